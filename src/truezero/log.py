"""The package's logger. Messages that every rank would print alike come from rank 0 only."""

import logging
import os
import sys

import torch.distributed as dist


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each record, so that progress bars and test capture can redirect it."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        print(f"[truezero] {label}{record.getMessage()}", file=sys.stderr, flush=True)


logger = logging.getLogger("truezero")
logger.setLevel(logging.INFO)
logger.addHandler(_StderrHandler())
logger.propagate = False

_warned: set[str] = set()


def _is_first_rank() -> bool:
    return dist.get_rank() == 0 if dist.is_initialized() else os.environ.get("RANK", "0") == "0"


def inform(message: str) -> None:
    if _is_first_rank():
        logger.info(message)


def warn(message: str) -> None:
    if _is_first_rank():
        logger.warning(message)


def warn_once(message: str, *, any_rank: bool = False) -> None:
    """Warn once per process. `any_rank` is for what only some ranks may see."""
    if message not in _warned and (any_rank or _is_first_rank()):
        _warned.add(message)
        logger.warning(message)
