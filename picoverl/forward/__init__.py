"""The forward pass, on micro-batches that are packed into one row without padding."""
