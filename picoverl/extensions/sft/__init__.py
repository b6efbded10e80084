"""Supervised fine-tuning with the trainer that does reinforcement learning."""
