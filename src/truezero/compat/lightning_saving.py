"""Keeps Lightning's `save_top_k` from removing a checkpoint while its successor is written in the background."""

import sys
from typing import Any


def remove_only_after_commit(module: Any) -> None:
    """Patch Lightning's `strategies.deepspeed` to wait for an `async_save` before it removes a checkpoint."""
    strategy_class = module.DeepSpeedStrategy
    plain = strategy_class.remove_checkpoint

    def remove_checkpoint(strategy: Any, *args: Any, **kwargs: Any) -> None:
        writer = sys.modules.get("truezero.checkpoint.writer")
        if writer is None or writer.wait_for_commit():  # A failure is raised by the next save, on all ranks.
            plain(strategy, *args, **kwargs)

    strategy_class.remove_checkpoint = remove_checkpoint
