"""The two commands, `python -m pipeline` and `pipeline-learn`."""
