"""Where a step's samples come from, if they are not generated at its start."""
