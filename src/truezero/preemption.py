"""Turns a scheduler's SIGTERM or SIGUSR1 into a save at the end of the step, and an exit that asks to be requeued.

The handler only sets a flag. The ranks compare their flags after each update, so one signal to any rank is enough.
"""

import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from truezero import log
from truezero.checkpoint import folder, mount
from truezero.config import Settings
from truezero.distributed.preemption_protocol import LISTENERS_VARIABLE, SAVED, SIGNALS, STATUS
from truezero.errors import ConfigError, UsageError
from truezero.execution.runtime import runtime


class Preempted(SystemExit):
    """Ends the script after the save. `truezero run` knows it by this attribute, and does not restart the ranks."""

    is_preemption = True


class Listener:
    """Handles the signals until it is closed. Earlier handlers of the script's still run."""

    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise UsageError("Only the main thread can handle preemption. Call initialize() there.")
        self.has_heard = False
        self._process = os.getpid()
        self._earlier = {number: signal.signal(number, self._hear) for number in SIGNALS}
        listeners = os.environ.get(LISTENERS_VARIABLE)
        self._mark = Path(listeners, f"{self._process}.{id(self)}") if listeners and os.path.isdir(listeners) else None
        if self._mark:
            self._mark.touch()
        self._is_open = True

    def _hear(self, number: int, frame: Any) -> None:
        earlier = self._earlier[signal.Signals(number)]
        is_active = self._is_open and os.getpid() == self._process
        if is_active:
            self.has_heard = True
        if callable(earlier):
            earlier(number, frame)
        # A forked loader must outlive a SIGUSR1 that goes to the whole job.
        elif not is_active and earlier == signal.SIG_DFL and (number == signal.SIGTERM or not self._is_open):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def any_rank_has_heard(self) -> bool:
        """All ranks call this."""
        return any(runtime.all_gather_object("looking for a notice of preemption", self.has_heard))

    def note_saved(self) -> None:
        if self._mark:
            self._mark.with_name(SAVED).touch()

    def close(self) -> None:
        """A handler that the script has installed since may still call ours, which then only passes the signal on."""
        self._is_open = False
        if self._mark:
            self._mark.unlink(missing_ok=True)
        for number, earlier in self._earlier.items():
            if signal.getsignal(number) == self._hear and threading.current_thread() is threading.main_thread():
                signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def checked_folder(settings: Settings) -> Path:
    """`checkpoint.preemption_dir`, once it has proved usable. All ranks call this."""
    with runtime.failing_together("checking checkpoint.preemption_dir"):
        root = folder.checked_root(settings.checkpoint.preemption_dir).absolute()
        if any(other.root == root for other in runtime.preemptible):
            raise ConfigError(f"Two engines have the checkpoint.preemption_dir {root}. Give each its own.")
    mount.check(root, must_delete=bool(settings.checkpoint.keep_last))
    return root


def leave(saved_to: Path) -> NoReturn:
    for number in SIGNALS:  # A repeated signal would change the status.
        signal.signal(number, signal.SIG_IGN)
    log.inform(f"Preempted. The run is saved in {saved_to}, and exits with status {STATUS}.")
    raise Preempted(STATUS)


class Preemption:
    """Saves one engine. With several, the process ends when each has taken a step and saved."""

    def __init__(self, settings: Settings) -> None:
        self.root = checked_folder(settings)
        self._listener = Listener()
        self._has_saved = False
        runtime.preemptible.append(self)

    def after_update(self, save: Callable[[Path], None]) -> None:
        if self._listener.any_rank_has_heard():
            save(self.root)
            self._has_saved = True
            if all(each._has_saved for each in runtime.preemptible):
                self._listener.note_saved()
                leave(self.root)

    def close(self) -> None:
        runtime.preemptible.remove(self)
        self._listener.close()
