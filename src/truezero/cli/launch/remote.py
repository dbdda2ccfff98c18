"""What ssh starts on each host: reads the job from standard input, runs it, and reports how it ended."""

import argparse
import contextlib
import dataclasses
import json
import os
import shutil
import signal
import socket
import sys
import threading
import time
from typing import Any, BinaryIO

from truezero import launcher_protocol
from truezero.cli.launch import failures, node
from truezero.cli.launch.ssh import FAILURE_MARK
from truezero.errors import TruezeroError, UsageError

_SECONDS_TO_REPORT = 5


def _stop_on_hang_up(channel: BinaryIO) -> None:
    """Raise each signal that the job's launcher sends as a line, and end the job when the channel closes."""
    for line in iter(channel.readline, b""):
        os.kill(os.getpid(), int(line))
    # This SIGTERM is no notice: the job ends now.
    if listeners := os.environ.get(launcher_protocol.LISTENERS_VARIABLE):
        shutil.rmtree(listeners, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGTERM)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            time.sleep(0.1)
    # No rank is left. If torchrun is waiting for other nodes to finish, it is in C++ and does not hear the signal.
    time.sleep(_SECONDS_TO_REPORT)
    os._exit(0)


def _run(job: dict[str, Any]) -> failures.Failure | None:
    if not os.path.isdir(job["folder"]):
        raise UsageError(f"There is no folder {job['folder']}. The script must be at the same path on every host.")
    os.chdir(job["folder"])
    os.environ.update(job["environment"])
    return node.launch(argparse.Namespace(**job["args"]), job["devices"])


def main() -> None:
    # Ranks must not inherit ssh's stdin. It is unbuffered, so that its reader holds no lock that blocks Python's exit.
    channel = os.fdopen(os.dup(0), "rb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    job = json.loads(channel.readline())
    threading.Thread(target=_stop_on_hang_up, args=(channel,), daemon=True).start()
    try:
        failure = _run(job)
    except TruezeroError as error:
        failure = failures.Failure(failures.Blame.RAISED, time.time(), 1, f"On {socket.gethostname()}: {error}")
    for number in launcher_protocol.PREEMPTION_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if failure:
        sys.stdout.buffer.write(FAILURE_MARK + json.dumps(dataclasses.asdict(failure)).encode() + b"\n")
        sys.exit(failure.status)


if __name__ == "__main__":
    main()
