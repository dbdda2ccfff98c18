"""Turns a scheduler's SIGTERM or SIGUSR1 into a save at the end of the step, and an exit that asks to be requeued.

The handler only sets a flag. The ranks compare their flags after each update, so one signal to any rank is enough.
"""

import os
import re
import signal
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from truezero import log
from truezero.checkpoint import folder, mount, salvage, writer
from truezero.config import Settings
from truezero.core.extension import Extension
from truezero.core.runtime import runtime
from truezero.errors import CheckpointError, ConfigError, UsageError
from truezero.launcher_protocol import LISTENERS_VARIABLE, PREEMPTED_STATUS, PREEMPTION_SIGNALS, SAVED
from truezero.sharding.model import ShardedModel


class Preempted(SystemExit):
    """Ends the script after the save. `truezero run` knows it by this attribute, and does not restart the ranks."""

    is_preemption = True


class SignalListener:
    """The one handler of the signals, for as long as any engine uses it. The script's own handlers still run."""

    _shared: "ClassVar[SignalListener | None]" = None

    def __init__(self) -> None:
        self.has_heard = False
        self.newest_user: object = None
        self._users, self._process, self._is_handling = 0, os.getpid(), False
        self._earlier: dict[int, Any] = {}
        listeners = os.environ.get(LISTENERS_VARIABLE)
        self._mark = Path(listeners, str(self._process)) if listeners and os.path.isdir(listeners) else None

    @classmethod
    def open(cls) -> "SignalListener":
        """Each call needs a `close`."""
        if not _on_main_thread():
            raise UsageError("Only the main thread can handle preemption. Call initialize() there.")
        listener = cls._shared = cls._shared or cls()
        listener._users += 1
        listener._install()
        if listener._mark:
            listener._mark.touch()
        return listener

    def _install(self) -> None:
        for number in PREEMPTION_SIGNALS:
            if _on_main_thread() and signal.getsignal(number) != self._hear:
                self._earlier[number] = signal.signal(number, self._hear)

    def _hear(self, number: int, frame: Any) -> None:
        if self._is_handling:  # The script's handler has called the one that it had replaced.
            return
        earlier, is_active = self._earlier[number], self._users and os.getpid() == self._process
        if is_active:
            self.has_heard = True
        if callable(earlier):
            self._is_handling = True
            try:
                earlier(number, frame)
            finally:
                self._is_handling = False
        # A forked loader must outlive a SIGUSR1 that goes to the whole job.
        elif not is_active and earlier == signal.SIG_DFL and (number == signal.SIGTERM or not self._users):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def any_rank_has_heard(self) -> bool:
        """All ranks call this."""
        self._install()  # The script may have set a handler since.
        return any(runtime.all_gather_object("looking for a notice of preemption", self.has_heard))

    def note_saved(self) -> None:
        if self._mark:
            self._mark.with_name(SAVED).touch()

    def close(self) -> None:
        self._users -= 1
        if self._users:
            return
        self.has_heard = False
        if self._mark:
            self._mark.unlink(missing_ok=True)
        for number, earlier in self._earlier.items():
            if _on_main_thread() and signal.getsignal(number) == self._hear:
                signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def checked_folder(settings: Settings) -> Path:
    """`checkpoint.preemption_dir`, once it has proved usable. All ranks call this."""
    given = settings.checkpoint.preemption_dir or ""
    with runtime.failing_together("checking preemption_dir"):
        path = os.path.expanduser(os.path.expandvars(given))
        if not path or path.startswith("~") or not all(map(os.environ.get, re.findall(r"\$\{?([A-Za-z_]\w*)", given))):
            raise ConfigError(
                f"checkpoint.preemption_dir is {given!r}, which is empty, or names a user or a variable that this "
                "rank does not have. Give a folder's path, or remove the key."
            )
        root = folder.checked_root(path).absolute()
    mount.check(root, must_delete=bool(settings.checkpoint.keep_last))
    return root


def save_what_can_be_saved(root: Path, save: Callable[[], object]) -> None:
    """Run `save`, which has no second try, past whatever would stop it. All ranks call this.

    If a part had to be left out, the process ends with status 1, so that it is not requeued to go on without that part.
    """
    try:
        writer.finish_background_save()
    except CheckpointError as error:
        log.warn(f"{error} The save before preemption goes ahead.")
    with salvage.leaving_out() as left_out:
        save()
    writer.finish_background_save()
    by_rank = runtime.all_gather_object("saving before preemption", left_out[:5])
    if reasons := " ".join(dict.fromkeys(reason for own in by_rank for reason in own)):
        raise SystemExit(f"Preempted. The weights are saved in {root}, but a part of the run is not. {reasons}")


def leave(saved_to: Path) -> NoReturn:
    for number in PREEMPTION_SIGNALS:  # A repeated signal would change the status.
        signal.signal(number, signal.SIG_IGN)
    log.inform(f"Preempted. The run is saved in {saved_to}, and exits with status {PREEMPTED_STATUS}.")
    raise Preempted(PREEMPTED_STATUS)


def _client_state(engine: Any) -> Mapping[str, Any] | None:
    state = engine.preemption_state() if callable(engine.preemption_state) else None
    if not isinstance(state, Mapping | None):
        raise UsageError(f"engine.preemption_state returned a {type(state).__name__}. Return a dict.")
    return state


class Preemption(Extension):
    """Saves an engine and ends the process. Of several engines, the newest takes over from the others."""

    def __init__(self, engine: Any) -> None:
        self._root, self._engine = checked_folder(engine.settings), weakref.ref(engine)
        self._listener = SignalListener.open()
        self._listener.newest_user = self
        # How many updates each engine of the process had taken at this one's last.
        self._steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def between_steps(self) -> None:
        engine = self._engine()
        if self._listener.any_rank_has_heard():
            save_what_can_be_saved(self._root, lambda: self._save(engine))
            self._listener.note_saved()
            leave(self._root)
        self._check(engine)
        self._steps.update({model: model.step_state.steps for model in ShardedModel.instances})

    def _save(self, engine: Any) -> None:
        salvage.optional(lambda: self._check(engine))
        state = salvage.optional(lambda: _client_state(engine))
        salvage.optional(writer.finish_background_save)  # `preemption_state` may have saved other engines.
        engine.save_checkpoint(self._root, client_state=state)

    def _check(self, engine: Any) -> None:
        """Raise now for what would spoil the save, since at the notice there is no second try."""
        if self._listener.newest_user is not self:
            raise UsageError(
                "Two engines that train have a checkpoint.preemption_dir, and would be saved at different points of "
                "the loop. Give the key to the one that steps last, and save the others in its preemption_state."
            )
        if engine.lr_scheduler is not None and not hasattr(engine.lr_scheduler, "state_dict"):
            raise UsageError(
                f"{type(engine.lr_scheduler).__name__} needs state_dict and load_state_dict, so that a save on "
                "preemption can keep the schedule."
            )
        if engine.preemption_state is None:
            if any(model is not engine._sharded and model.step_state.steps > n for model, n in self._steps.items()):
                raise UsageError(
                    "Another engine trains beside the one with checkpoint.preemption_dir, and a save on preemption "
                    "would lose it. Call its save_checkpoint in engine.preemption_state."
                )
            if engine.lr_scheduler is None and any("initial_lr" in group for group in engine.optimizer.param_groups):
                raise UsageError(
                    "The optimizer has a schedule that the engine does not know, and that a save on preemption would "
                    "lose. Pass it to initialize(), or step it and return its state in engine.preemption_state."
                )
        elif not callable(engine.preemption_state):
            raise UsageError("engine.preemption_state must be a function that returns a dict, as in `lambda: {...}`.")

    def close(self) -> None:
        self._listener.close()
