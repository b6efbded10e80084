"""Supervised fine-tuning, on the same loop and workers as reinforcement learning."""
