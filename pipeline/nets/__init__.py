"""Networks, and the players that act with them."""
