"""Timings, summaries of a batch and of a validation, and the loggers that show them."""
