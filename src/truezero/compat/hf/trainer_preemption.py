"""Preemption under transformers' Trainer, whose own files must be in the checkpoint for a run to resume.

Trainer's `enable_jit_checkpoint` lets each rank save at whichever callback follows its own timer. The ranks would
save at different points, and one of those points comes after the update but before Trainer counts it. So its callback
is replaced by one that agrees with the other ranks, at the end of a step.
"""

import contextlib
import inspect
import sys
from pathlib import Path
from typing import Any

from truezero import log
from truezero.checkpoint import disk, mount, salvage
from truezero.checkpoint.together import on_first_rank
from truezero.compat.hf import trainer_saving
from truezero.core.runtime import runtime
from truezero.features import preemption
from truezero.semantics.patching import patched
from truezero.sharding.model import ShardedModel

_ACTIVITY = "saving before preemption"
# Scripts look for this file of Trainer's before they resume.
_SENTINEL = "checkpoint-is-incomplete.txt"


def calling_trainer() -> Any:
    """The Trainer that is initializing an engine on this thread, if any."""
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    frame = inspect.currentframe() if trainer_class else None
    while frame:
        caller = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if isinstance(caller, trainer_class or ()) and hasattr(caller, "callback_handler"):
            return caller
        frame = frame.f_back
    return None


def attach(trainer: Any, model: ShardedModel) -> None:
    """Make Trainer save on preemption, if its arguments or the config ask for that."""
    root = None if model.settings.checkpoint.preemption_dir is None else preemption.checked_folder(model.settings)
    if root is None and not getattr(trainer.args, "enable_jit_checkpoint", False):
        return
    if root is None:
        mount.check(Path(trainer.args.output_dir))
    elif root != Path(trainer.args.output_dir).absolute():
        log.warn(
            f"checkpoint.preemption_dir is {root}, but resume_from_checkpoint=True looks only in Trainer's output_dir. "
            "Make the two equal, or resume by naming the checkpoint."
        )
    callbacks = trainer.callback_handler.callbacks
    replaced = [each for each in callbacks if getattr(each, "jit_manager", None)]
    for own in replaced:
        for event in ("on_pre_optimizer_step", "on_step_begin", "on_step_end", "on_epoch_end"):
            setattr(own, event, lambda *args, **kwargs: None)
    listener, listening = preemption.SignalListener.open(), contextlib.ExitStack()
    listening.callback(listener.close)
    model.on_close(listening.close)

    class SaveWhenPreempted(sys.modules["transformers"].TrainerCallback):  # type: ignore[name-defined, misc]
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            # Trainer may have had the signal before the engine existed.
            if any(own.jit_manager.is_checkpoint_requested for own in replaced):
                listener.has_heard = True
            if listener.any_rank_has_heard():
                folder = root or Path(args.output_dir)
                preemption.save_what_can_be_saved(folder, lambda: _save(trainer, folder))
                listener.note_saved()
                for own in replaced:
                    own.jit_manager.is_checkpoint_requested = False
                if root:
                    preemption.leave(root)
                control.should_save, control.should_training_stop = False, True

        def on_train_end(self, *args: Any, **kwargs: Any) -> None:
            listening.close()
            callbacks[:] = [each for each in callbacks if each is not self]

    callbacks.append(SaveWhenPreempted())


def _save(trainer: Any, root: Path) -> None:
    trainer_saving.forget_rotation(trainer)  # The save that it waited for may have failed.
    sentinel = root / f"checkpoint-{trainer.state.global_step}" / _SENTINEL
    on_first_rank(_ACTIVITY, lambda: _mark_as_incomplete(sentinel))
    plain_save_model = trainer.save_model

    def save_model(*args: Any, **kwargs: Any) -> None:
        """A resume needs only the engine's checkpoint, which comes next. An older one with a model then stays."""
        if salvage.optional(lambda: [plain_save_model(*args, **kwargs)]) is None:
            patches.enter_context(patched(trainer.args, "save_total_limit", None))

    with contextlib.ExitStack() as patches:
        patches.enter_context(patched(trainer.args, "output_dir", str(root)))
        patches.enter_context(patched(trainer.args, "save_only_model", False))
        patches.enter_context(patched(trainer, "save_model", save_model))
        trainer._save_checkpoint(trainer.model, trial=None)
    trainer_saving.finish_save(trainer)
    runtime.all_gather_object(_ACTIVITY)  # All ranks have written their files.
    on_first_rank(_ACTIVITY, lambda: disk.remove(sentinel))


def _mark_as_incomplete(sentinel: Path) -> None:
    disk.make_folder(sentinel.parent)
    sentinel.write_text("The save has not finished.\n")
