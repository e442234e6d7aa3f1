"""Fast paths. Each computes what some readable code defines, and steps aside if that changes."""
