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

from truezero import launcher_protocol, torch_private
from truezero.semantics.patching import patched

_LISTENERS = "listeners"


@contextlib.contextmanager
def relaying(args: argparse.Namespace, folder: Path) -> Iterator[None]:
    """Inside, pass SIGTERM and SIGUSR1 to the ranks that listen for them. While none does, they end the job."""
    (listeners := folder / _LISTENERS).mkdir()
    os.environ[launcher_protocol.LISTENERS_VARIABLE] = str(listeners)
    args.signals_to_handle += ",SIGUSR1"
    handler, restart = torch_private.torchrun_hooks()
    end_the_job, restart_ranks = getattr(*handler), getattr(*restart)
    relayed: list[int] = []

    def handle(number: int, frame: Any) -> None:
        listening = (
            {path.name for path in listeners.glob("*")} if number in launcher_protocol.PREEMPTION_SIGNALS else set()
        )
        ranks = [child for child in psutil.Process().children(recursive=True) if str(child.pid) in listening]
        if not ranks:
            end_the_job(number, frame)
        relayed.append(number)
        for rank in ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.send_signal(signal.Signals(number))

    def restart_unless_preempted(*arguments: Any) -> None:
        if relayed or ranks_have_saved(folder):
            end_the_job(relayed[-1] if relayed else signal.SIGTERM, None)
        restart_ranks(*arguments)
        # When a node joins, torchrun stops the ranks with a SIGTERM of its own. They save, but the job goes on.
        (listeners / launcher_protocol.SAVED).unlink(missing_ok=True)

    with patched(*handler, handle), patched(*restart, restart_unless_preempted):
        yield


def ranks_have_saved(folder: Path) -> bool:
    return (folder / _LISTENERS / launcher_protocol.SAVED).exists()
