"""A model's files, its shards over the ranks, and its optimizer's state."""
