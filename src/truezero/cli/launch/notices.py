"""Passes a notice of preemption on to the ranks that handle it, and then lets them take as long as they need.

torchrun would signal each rank's whole process group, which ends its data loaders, and kill it 30 seconds later.
"""

import argparse
import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from truezero import torch_private
from truezero.distributed import notice
from truezero.intercept.patching import patched

_LISTENERS = "listeners"


@contextlib.contextmanager
def relaying(args: argparse.Namespace, folder: Path) -> Iterator[None]:
    """While no rank listens, the signals end the job as any other does."""
    (listeners := folder / _LISTENERS).mkdir()
    os.environ[notice.LISTENERS_VARIABLE] = str(listeners)
    args.signals_to_handle += ",SIGUSR1"
    place = torch_private.torchrun_signal_handler()
    end_the_job = getattr(*place)

    def handle(number: int, frame: Any) -> None:
        listening = {path.stem for path in listeners.glob("*")} if number in notice.SIGNALS else set()
        ranks = [child for child in psutil.Process().children(recursive=True) if str(child.pid) in listening]
        if not ranks:
            end_the_job(number, frame)
        for rank in ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.send_signal(signal.Signals(number))

    with patched(*place, handle):
        yield


def ranks_have_saved(folder: Path) -> bool:
    return (folder / _LISTENERS / notice.SAVED).exists()
