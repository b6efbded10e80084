"""What surrounds the training loop: the printed plan, the run folder, checkpoints and the log."""
