"""How ranks tell `truezero run` that an option such as `--audit` has taken effect."""

import contextlib
import os
from pathlib import Path
from typing import Literal

# `truezero run` names a folder here, which gets one empty file for each option.
FOLDER_VARIABLE = "TRUEZERO_RECEIPTS"

Option = Literal["audit", "memory-budget"]


def confirm(option: Option) -> None:
    if folder := os.environ.get(FOLDER_VARIABLE):
        with contextlib.suppress(FileNotFoundError):  # This process has outlived its launcher.
            Path(folder, option).touch()


def is_confirmed(option: Option, folder: Path) -> bool:
    return (folder / option).exists()
