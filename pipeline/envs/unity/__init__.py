"""Unity games, over the ML-Agents protocol."""
