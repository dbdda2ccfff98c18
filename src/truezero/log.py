"""truezero's messages. Those that every rank would print alike come from rank 0 only.

They go to stderr whatever the script does to `logging`: frameworks filter, disable or turn down every logger but their
own, and would hide a warning or the audit's verdict. `TRUEZERO_LOG_LEVEL=warning` leaves out all that only informs.
"""

import logging
import os
import sys


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each record, so that progress bars and test capture can redirect it."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        print(f"[truezero] {label}{record.getMessage()}", file=sys.stderr, flush=True)


_stderr = _StderrHandler()

# The logger that scripts find by name. It is the parent of `deepspeed.utils.logger`, and takes the script's handlers.
_named = logging.getLogger("truezero")
_named.setLevel(logging.INFO)
_named.addHandler(_stderr)
_named.propagate = False


class _UnregisteredLogger(logging.Logger):
    """A logger that `logging` does not know of, so that no configuration reaches it."""

    def isEnabledFor(self, level: int) -> bool:
        wanted = os.environ.get("TRUEZERO_LOG_LEVEL", "").upper()
        return level >= logging.getLevelNamesMapping().get(wanted, logging.INFO)

    def handle(self, record: logging.LogRecord) -> None:
        _stderr.emit(record)
        for handler in _named.handlers:
            if handler is not _stderr and record.levelno >= handler.level:
                handler.handle(record)


logger = _UnregisteredLogger("truezero")

_warned: set[str] = set()


def _is_first_rank() -> bool:
    dist = sys.modules.get("torch.distributed")  # The commands that need no torch log too.
    return dist.get_rank() == 0 if dist and dist.is_initialized() else os.environ.get("RANK", "0") == "0"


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
