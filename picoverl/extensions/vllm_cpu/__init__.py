"""Runs vLLM on a machine without a GPU, so that its code path can be tried and tested there."""
