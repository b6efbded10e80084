"""Ways to run a scorer: in worker processes, from a user's file, or as a model."""
