"""Runs users' code in threads or in worker processes, under a time limit.

Nothing here imports torch, so that a worker process can be small.
"""
