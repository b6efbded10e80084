"""Reads a command line and its YAML files into the dataclasses of config.py."""
