"""ZeRO training for PyTorch with the numbers of one plain process.

Names load on first use, so that `import truezero`, and with it the launcher, starts without importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from truezero import compat
from truezero.compat import alias as _alias
from truezero.version import __version__

if TYPE_CHECKING:
    from truezero import errors, utils, zero
    from truezero import recompute as checkpointing
    from truezero.compat.deepspeed.engine import DeepSpeedEngine
    from truezero.core.init_distributed import init_distributed
    from truezero.start import initialize
    from truezero.transforms.base.script_hooks import tokenwise

__all__ = [
    "DeepSpeedEngine",
    "__version__",
    "checkpointing",
    "errors",
    "init_distributed",
    "initialize",
    "tokenwise",
    "utils",
    "zero",
]

_MODULES = {"checkpointing": "recompute", "errors": "errors", "utils": "utils", "zero": "zero"}
_NAMES = {
    "DeepSpeedEngine": "compat.deepspeed.engine",
    "initialize": "start",
    "init_distributed": "core.init_distributed",
    "tokenwise": "transforms.base.script_hooks",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        value = importlib.import_module(f"truezero.{_MODULES[name]}")
    elif name in _NAMES:
        value = getattr(importlib.import_module(f"truezero.{_NAMES[name]}"), name)
    else:
        return compat.lookup(name)
    if name == "zero":
        compat.modules.add_attributes()
    globals()[name] = value
    return value


_alias.add_to_process()
compat.modules.add_finder()  # For `from truezero.ops.adam import FusedAdam` and the like.
compat.on_import.watch_for_accelerate()
