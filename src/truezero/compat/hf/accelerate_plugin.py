"""Keeps a config's `steps_per_print`, which accelerate overwrites with infinity to silence DeepSpeed."""

import functools
import importlib
import os
from typing import Any

from truezero.compat import alias

_KEY = "steps_per_print"


def keep_steps_per_print(module: Any) -> None:
    """Patch `accelerate.utils.dataclasses`. Trainer's config goes through its `DeepSpeedPlugin` too."""
    plain = module.DeepSpeedPlugin.__post_init__

    @functools.wraps(plain)
    def post_init(plugin: Any) -> None:
        steps = _config_of(plugin).get(_KEY, "auto") if alias.is_in_use() else "auto"
        plain(plugin)
        if steps != "auto":
            plugin.deepspeed_config[_KEY] = steps

    module.DeepSpeedPlugin.__post_init__ = post_init


def _config_of(plugin: Any) -> dict[str, Any]:
    source = plugin.hf_ds_config or os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    if isinstance(source, dict | str) and source != "none":
        source = importlib.import_module("accelerate.utils.deepspeed").HfDeepSpeedConfig(source)
    return getattr(source, "config", {})
