"""Helpers under DeepSpeed's names."""

import importlib
from typing import Any

from truezero import device_memory
from truezero.data import RepeatingLoader
from truezero.distributed.startup import current_device
from truezero.log import logger
from truezero.optim.kinds import declare_tensor_wise
from truezero.utils import fragments, leaves
from truezero.utils.fragments import *  # noqa: F403
from truezero.utils.leaves import *  # noqa: F403

__all__ = ["RepeatingLoader", "declare_tensor_wise", "logger", "memory_in_use"]
__all__ += fragments.__all__
__all__ += leaves.__all__


def memory_in_use() -> int:
    """This rank's bytes in tensors on its accelerator. On CPU, the resident bytes of its process."""
    return device_memory.memory_in_use(current_device())


def __getattr__(name: str) -> Any:
    """For `import truezero as deepspeed`: the rest of `deepspeed.utils`."""
    return importlib.import_module("truezero.compat.modules").look_up("utils", name)
