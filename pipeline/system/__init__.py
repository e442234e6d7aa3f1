"""Files, processes, signals and the terminal, alike on every operating system."""
