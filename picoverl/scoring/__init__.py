"""Support for rewards.py: maths answers, users' reward functions, and their results."""
