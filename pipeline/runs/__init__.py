"""What a run keeps in its folder: its settings, its journal and its checkpoints."""
