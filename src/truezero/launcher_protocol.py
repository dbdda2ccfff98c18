"""How ranks tell `truezero run` that they handle preemption, have saved, or have applied an option like `--audit`."""

import contextlib
import os
import signal
from pathlib import Path
from typing import Literal

PREEMPTION_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
# EX_TEMPFAIL: "try again later".
PREEMPTED_STATUS = 75
# `truezero run` names a folder here. A rank that handles the signals says so with a file named after its process id.
LISTENERS_VARIABLE = "TRUEZERO_LISTENERS"
# A file in that folder, which says that the ranks have saved.
SAVED = "saved"
# `truezero run` names a folder here, which gets one empty file for each option that has taken effect.
RECEIPTS_VARIABLE = "TRUEZERO_RECEIPTS"

Option = Literal["audit", "fast", "memory-budget", "profile"]


def confirm(option: Option) -> None:
    if folder := os.environ.get(RECEIPTS_VARIABLE):
        with contextlib.suppress(FileNotFoundError):  # This process has outlived its launcher.
            Path(folder, option).touch()


def is_confirmed(option: Option, folder: Path) -> bool:
    return (folder / option).exists()
