"""Composes YAML files as Hydra does and interpolates as OmegaConf does, and needs neither."""

from picoverl.compose.composer import Assignment, Composer, Override, compose
from picoverl.compose.interpolate import resolve
from picoverl.errors import ConfigError

__all__ = ["Assignment", "Composer", "ConfigError", "Override", "compose", "resolve"]
