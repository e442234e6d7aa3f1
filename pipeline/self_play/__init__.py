"""Self-play: opponent pools, matchmaking and ratings."""
