"""What vLLM needs to run on a machine without a GPU."""
