"""Sweeps and searches: many runs under one parent."""
