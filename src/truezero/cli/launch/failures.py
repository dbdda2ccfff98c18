"""Picks the rank failure that caused the others."""

import enum
import json
import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from truezero import launcher_protocol

# Errors that surviving ranks raise when a peer has died.
_LOST_PEER = re.compile(
    r"RankError|Dist(Backend|Network|Store)Error|Connection (closed|reset)|Broken pipe|NCCL communicator was aborted"
)
# A `RankError` that the rank has caused itself.
_OWN_FAULT = re.compile(r"Rank \d+ failed (in|halfway through) a collective")


class Blame(enum.IntEnum):
    """How likely a failure is to be the root cause. Lower is more likely."""

    RAISED = 0
    DIED = 1
    LOST_A_PEER = 2
    WAS_STOPPED = 3


@dataclass(frozen=True)
class Failure:
    blame: int
    time: float
    status: int
    message: str

    def __str__(self) -> str:
        return f"[truezero] {self.message.rstrip()}"


def first(failures: Iterable[Failure]) -> Failure | None:
    return min(failures, key=lambda failure: (failure.blame, failure.time), default=None)


def recorded(folder: Path) -> dict[int, Failure]:
    """The errors that `worker.py` wrote down, by rank."""
    failures = {}
    for path in folder.glob("*.json"):
        record = json.loads(path.read_text())
        has_lost_a_peer = _LOST_PEER.search(record["error"]) and not _OWN_FAULT.search(record["error"])
        blame = Blame.LOST_A_PEER if has_lost_a_peer else Blame.RAISED
        message = f"Rank {record['rank']} on {record['host']} failed first:\n{record['traceback']}"
        failures[record["rank"]] = Failure(blame, record["time"], 1, message)
    return failures


def unexplained(rank: int, host: str, exit_code: int, time: float) -> Failure:
    """The failure of a rank that ended with no Python error."""
    if exit_code > 0:
        return Failure(Blame.DIED, time, exit_code, f"Rank {rank} on {host} exited with status {exit_code}.")
    number = -exit_code
    message = f"Rank {rank} on {host} was ended by signal {number} ({signal.strsignal(number)})."
    if number == signal.SIGKILL:
        message += " That is usually the kernel, when the machine or the container runs out of memory."
    return Failure(Blame.WAS_STOPPED if number == signal.SIGTERM else Blame.DIED, time, 128 + number, message)


def preempted() -> Failure:
    message = f"Preempted; the ranks have saved and ended. The status is {launcher_protocol.PREEMPTED_STATUS}."
    return Failure(Blame.WAS_STOPPED, 0.0, launcher_protocol.PREEMPTED_STATUS, message)


def unused(what: str) -> Failure:
    """The failure of a job that ended well, but without doing what an option asked for."""
    fix = "Give Trainer or accelerate a DeepSpeed config, or train through deepspeed.initialize()."
    return Failure(Blame.WAS_STOPPED, float("inf"), 1, f"{what}. {fix}")


def interrupted(number: int, time: float) -> Failure:
    message = f"Stopped by {signal.Signals(number).name}; all ranks have ended."
    return Failure(Blame.WAS_STOPPED, time, 128 + number, message)
