"""The one loop, and all that it drives."""
