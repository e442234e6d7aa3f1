"""Comparing finished runs: statistics, tables, figures and a page."""
