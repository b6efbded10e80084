"""What the two engines of rollout.py are built on."""
