"""The first code of each rank: runs the user's script, and writes down its error for the launcher to show once.

The launcher starts this by its path, and it imports no torch: a script may set variables that torch reads on import.
"""

import contextlib
import ctypes
import importlib
import io
import json
import os
import runpy
import signal
import socket
import sys
import time
import traceback
from types import TracebackType
from typing import Any

SETTINGS_VARIABLE = "TRUEZERO_WORKER"
_SECONDS_TO_EXIT = 30
_PR_SET_PDEATHSIG = 1


def _run_script(as_module: bool) -> dict[str, Any]:
    del sys.argv[0]
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if as_module else os.path.dirname(os.path.realpath(sys.argv[0]))
    if as_module:
        return runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    return runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")


def _from_the_script(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__file__") in (__file__, runpy.__file__):
        frames = frames.tb_next
    return frames


def _record(folder: str, error: str, details: str) -> None:
    rank = int(os.environ["RANK"])
    record = {"rank": rank, "host": socket.gethostname(), "time": time.time(), "error": error, "traceback": details}
    path = os.path.join(folder, str(rank))
    with open(path, "w") as file:
        json.dump(record, file)
    os.replace(path, f"{path}.json")


def _fail(error: BaseException, settings: dict[str, Any]) -> None:
    error = error.with_traceback(_from_the_script(error.__traceback__))
    launcher_shows_it = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) >= int(os.environ["TORCHELASTIC_MAX_RESTARTS"])
    if isinstance(error, SystemExit):
        summary = details = str(error.code)
    else:
        summary, details = "".join(traceback.format_exception_only(error)), "".join(traceback.format_exception(error))
    try:
        if launcher_shows_it:
            _record(settings["errors"], summary, details)
    except OSError:
        launcher_shows_it = False
    # Experiment trackers learn of a crash through `sys.excepthook`, so it is called even when its output is hidden.
    silent = launcher_shows_it and not settings["own_logs"]
    with contextlib.redirect_stderr(io.StringIO()) if silent else contextlib.nullcontext():
        sys.excepthook(type(error), error, error.__traceback__)
    # A rank that hung on its way out would leave the others waiting and its error unseen.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_SECONDS_TO_EXIT)
    sys.exit(1)


def main() -> dict[str, Any] | None:
    settings = json.loads(os.environ.pop(SETTINGS_VARIABLE))
    if sys.platform == "linux":
        # Ranks have sessions of their own, and would outlive a launcher that is killed outright.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if settings["cores"]:
        os.sched_setaffinity(0, settings["cores"][int(os.environ["LOCAL_RANK"])])
    # The `deepspeed` command's names for the same facts.
    os.environ["LOCAL_SIZE"] = os.environ["LOCAL_WORLD_SIZE"]
    os.environ.update(CROSS_RANK=os.environ["GROUP_RANK"], CROSS_SIZE=os.environ["GROUP_WORLD_SIZE"])
    importlib.import_module("truezero")  # See `compat.on_import`.
    try:
        return _run_script(settings["module"])
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BaseException as error:
        if getattr(error, "is_preemption", False):  # torchrun would take any other status for a crash, and restart.
            sys.exit(0)
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            raise
        _fail(error, settings)
    return None


if __name__ == "__main__":
    script_globals = main()  # kept until the interpreter ends, as a script's own would be
