"""MLflow: sending a run's journal to a store, reading runs back, and the UI."""
