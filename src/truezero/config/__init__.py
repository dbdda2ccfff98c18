"""Typed settings, read from DeepSpeed's config format. Reading them imports no torch, so `truezero check` is quick."""

from truezero.config.reading import ConfigSource, read_config
from truezero.config.review import load_settings
from truezero.config.settings import Batch, Settings

__all__ = ["Batch", "ConfigSource", "Settings", "load_settings", "read_config"]
