"""All that exists only because DeepSpeed has it: module paths, `ds_*` attributes and the import alias.

`truezero.__getattr__` comes here even while the core is still being imported, so nothing heavy loads at the top.
"""

import importlib
from typing import Any

from truezero.compat import modules

__all__ = ["install", "lookup"]


def install() -> None:
    """Make DeepSpeed's module paths importable and its attributes readable. Calling it again changes nothing."""
    from truezero.compat import attributes

    modules.add_finder()
    attributes.add_attributes()


def lookup(name: str) -> Any:
    """What `deepspeed.<name>` is, for the names that the core of truezero does not have itself."""
    if name in modules.BORROWED_PACKAGES:
        install()
        return importlib.import_module(f"truezero.{name}")
    for source, names in modules.BORROWED_NAMES.items():
        if name in names:
            install()
            return getattr(importlib.import_module(source), name)
    if name in modules.LACKING:
        raise AttributeError(modules.explain_absence(name))
    raise AttributeError(f"module 'truezero' has no attribute {name!r}")
