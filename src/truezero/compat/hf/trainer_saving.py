"""Keeps transformers' Trainer from relying on a checkpoint that is not whole.

Trainer assumes that a save is done when `save_checkpoint` returns, but with `async_save` it is not. And its automatic
resume takes the folder with the highest number, also if the job was killed while writing it. So does its rotation,
where the file system's times are unreliable.

`import truezero` may import this file and must stay fast, so whatever needs torch is imported where it is used.
"""

import contextlib
import functools
import json
import re
import sys
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from truezero.compat import alias

# For each Trainer, the deletion of older checkpoints that waits for its background save.
_rotations: weakref.WeakKeyDictionary[Any, Callable[[], None]] = weakref.WeakKeyDictionary()


def delete_only_after_commit(module: Any) -> None:
    """Patch `transformers.trainer` to delete older checkpoints only once an `async_save` has been committed."""
    plain = module.Trainer._save_checkpoint
    module.get_last_checkpoint = sys.modules["transformers.trainer_utils"].get_last_checkpoint

    class FinishSave(module.TrainerCallback):  # type: ignore[misc]
        def __init__(self, trainer: Any) -> None:
            self.trainer = weakref.ref(trainer)

        def on_log(self, *args: Any, logs: Any = None, **kwargs: Any) -> None:
            if "train_runtime" in (logs or {}):  # The last event before Trainer deletes all but the best checkpoint.
                self.on_train_end()

        def on_train_end(self, *args: Any, **kwargs: Any) -> None:
            if _saves_in_background(trainer := self.trainer()):
                finish_save(trainer)

    @functools.wraps(plain)
    def save_checkpoint(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if not _saves_in_background(trainer):
            return plain(trainer, *args, **kwargs)
        from truezero.semantics.patching import patched

        finish_save(trainer)
        if not any(isinstance(each, FinishSave) for each in trainer.callback_handler.callbacks):
            trainer.callback_handler.callbacks.insert(0, FinishSave(trainer))
        rotate, push = module.rotate_checkpoints, trainer._push_from_checkpoint

        def rotate_later(*args: Any, **kwargs: Any) -> None:
            _rotations[trainer] = functools.partial(rotate, *args, **kwargs)

        def push_when_whole(folder: str) -> None:
            if trainer.args.hub_strategy in ("checkpoint", "all_checkpoints"):
                trainer.model_wrapped.wait_for_checkpoint()
            push(folder)

        with (
            patched(module, "rotate_checkpoints", rotate_later),
            patched(trainer, "_push_from_checkpoint", push_when_whole),
        ):
            return plain(trainer, *args, **kwargs)

    module.Trainer._save_checkpoint = save_checkpoint


def _saves_in_background(trainer: Any) -> bool:
    engine: Any = getattr(trainer, "model_wrapped", None)
    return alias.is_engine(engine) and engine.settings.checkpoint.async_save


def finish_save(trainer: Any) -> None:
    """Wait for the background save, and then delete what it replaces. All ranks call this."""
    from truezero.checkpoint.together import together

    rotate = _rotations.pop(trainer, lambda: None)
    trainer.model_wrapped.wait_for_checkpoint()
    together("deleting Trainer's older checkpoints", rotate)  # No rank may begin the next folder meanwhile.


def forget_rotation(trainer: Any) -> None:
    _rotations.pop(trainer, None)


def resume_from_whole_checkpoints(module: Any) -> None:
    """Patch `transformers.trainer_utils` to pass over an engine's unfinished checkpoints."""
    plain = module.get_last_checkpoint

    def sort_checkpoints(plain_sort: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
        """Put unfinished checkpoints first, since rotation deletes from the front."""
        paths = plain_sort(*args, **kwargs)
        unfinished = _unfinished(map(Path, paths))
        return sorted(paths, key=lambda path: Path(path) not in unfinished)

    @functools.wraps(plain)
    def get_last_checkpoint(folder: Any) -> Any:
        last = plain(folder)
        if last is None or not (unfinished := _unfinished(Path(folder).iterdir())):
            return last
        for path in sorted(_numbered(Path(folder).iterdir()), key=lambda path: -int(path.name.partition("-")[2])):
            if path not in unfinished:
                return str(Path(last).with_name(path.name))
            from truezero.log import warn_once

            warn_once(f"{path} is passed over, because its save never finished.")
        return None

    module.get_last_checkpoint = get_last_checkpoint
    module.sort_checkpoints = functools.partial(sort_checkpoints, module.sort_checkpoints)


def _numbered(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if re.fullmatch(r"checkpoint-\d+", path.name)]


def _unfinished(paths: Iterable[Path]) -> set[Path]:
    """The checkpoints among one folder's `paths` whose save was killed."""
    saved = _numbered(paths)
    if not any(any(path.glob("global_step*")) for path in saved):
        return set()
    by_trainer = any((path / "training_args.bin").exists() for path in saved)
    return {path for path in saved if not _is_whole(path, by_trainer=by_trainer)}


def _is_whole(path: Path, *, by_trainer: bool) -> bool:
    from truezero.checkpoint.folder import holds_checkpoint

    if (tags := list(path.glob("global_step*"))) and not any(map(holds_checkpoint, tags)):
        return False
    if not by_trainer:
        return bool(tags)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return bool(json.loads((path / "trainer_state.json").read_bytes()))  # Trainer writes it last.
    return False
