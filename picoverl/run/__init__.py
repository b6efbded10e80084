"""A run as a whole: its plan, its folder and its checkpoints."""
