"""Curricula: environment parameters that get harder as the policy gets better."""
