"""All that exists only because DeepSpeed has it: its names in `deepspeed/`, and adapters for its callers in `hf/`.

Pickles name the paths of `optimizers.py`, `tiling.py` and `distributed_attention.py`, and the command that `truezero
enable` writes names that of `runner.py`, so these must stay where they are.

`import truezero` comes here, so nothing heavy loads at the top.
"""

import importlib
from typing import Any

from truezero.compat import modules, on_import

__all__ = ["lookup", "on_import"]


def lookup(name: str) -> Any:
    """What `deepspeed.<name>` is, for the names that the core of truezero does not have itself."""
    if name in modules.BORROWED_PACKAGES:
        return importlib.import_module(f"truezero.{name}")
    for source, names in modules.BORROWED_NAMES.items():
        if name in names:
            modules.add_attributes()
            return getattr(importlib.import_module(source), name)
    if name in modules.LACKING:
        raise AttributeError(modules.explain_absence(name))
    raise AttributeError(f"module 'truezero' has no attribute {name!r}")
