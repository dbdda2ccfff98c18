"""Memory, for a script's own progress line."""

from truezero import device_memory
from truezero.distributed.startup import current_device


def memory_in_use() -> int:
    """This rank's bytes in tensors on its accelerator. On CPU, the resident bytes of its process."""
    return device_memory.memory_in_use(current_device())
