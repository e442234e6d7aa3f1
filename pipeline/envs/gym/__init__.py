"""The adapters of Gymnasium and PettingZoo."""
