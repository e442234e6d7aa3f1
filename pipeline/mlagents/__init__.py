"""All that knows of ML-Agents' flags, trainer files, checkpoints and results folders."""
