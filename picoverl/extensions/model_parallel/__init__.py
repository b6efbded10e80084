"""Tensor and expert parallelism on top of FSDP."""
