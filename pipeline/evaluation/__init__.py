"""Playing episodes without learning: to evaluate, to record, and for matches."""
