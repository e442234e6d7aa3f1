"""The record of a run: its folder, its journal, MLflow and the console."""
