"""Built-in games. Each plays all its arenas at once, with array operations."""
