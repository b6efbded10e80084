"""From a command line and its files to the dataclasses of config.py."""
