"""Environments, behind one protocol. No torch."""
