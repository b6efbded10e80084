"""Hydra's composition and OmegaConf's interpolation, with neither installed."""

from picoverl.compose.composer import Assignment, Composer, Override, compose
from picoverl.compose.interpolate import resolve
from picoverl.errors import ConfigError

__all__ = ["Assignment", "Composer", "ConfigError", "Override", "compose", "resolve"]
