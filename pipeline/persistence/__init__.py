"""Checkpoints: their format, their migrations, and loading weights and players from them."""
