"""Support for the engines in rollout.py: the built-in engine's decoders, and vLLM's set-up."""
