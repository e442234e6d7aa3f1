"""Reward signals. Each is a stream with its own strength, discount and value head."""
