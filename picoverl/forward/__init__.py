"""The one forward pass, on packed micro-batches."""
