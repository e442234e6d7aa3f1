"""Watching a run, to say why it is not learning."""
