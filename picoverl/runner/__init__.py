"""Worker processes for users' code. Nothing here imports torch, so a worker can be small."""
