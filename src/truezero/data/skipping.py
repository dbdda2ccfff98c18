"""Notices a script that skips batches after a load, although the loader has already resumed past them.

DeepSpeed's loader starts afresh after a load, so scripts written for it skip what they have trained on. Here that would
lose as many batches again.
"""

import sys
import weakref
from typing import Any, NoReturn

from torch import Tensor

from truezero import torch_private
from truezero.errors import UsageError


class _Untouched(Tensor):
    """The class of a batch's tensor until its first use."""

    @classmethod
    @torch_private.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        torch_private.map_instances(_Untouched, _touch, (args, kwargs))
        with torch_private.subclasses_off():
            return func(*args, **(kwargs or {}))


def _touch(tensor: Tensor) -> None:
    tensor.__class__ = Tensor
    vars(tensor).pop("_batch").was_used = True


class _Batch:
    def __init__(self, batch: Any) -> None:
        self.was_used = self.has_text = False
        self.tensors: list[weakref.ref[Tensor]] = []
        contents = getattr(batch, "data", batch) if hasattr(batch, "keys") else batch
        torch_private.map_instances(Tensor, self._watch, contents)
        torch_private.map_instances(str, self._note_text, contents)
        # Lists and dicts take no weak reference, so the count of references tells whether the script keeps one.
        self._held = None if self.tensors else batch

    def _note_text(self, text: str) -> None:
        """Note that a batch has text. A script may use only that, which leaves no trace on its tensors."""
        self.has_text = True

    def _watch(self, tensor: Tensor) -> None:
        if type(tensor) is Tensor:
            self.tensors.append(weakref.ref(tensor))
            tensor.__class__, vars(tensor)["_batch"] = _Untouched, self

    @property
    def tensors_are_gone(self) -> bool:
        return all(tensor() is None for tensor in self.tensors)

    @property
    def is_gone(self) -> bool:
        return self.tensors_are_gone if self.tensors else sys.getrefcount(self._held) <= 2


class SkipWatch:
    """Watches the batches between a load and the first step."""

    def __init__(self, done: int, lead: int | None, accumulation: int) -> None:
        """`done` batches of the epoch came before the save. The run that saved drew `lead` before it first trained."""
        self._done, self._lead = done, lead if done else None
        self._lookahead = self._lead or accumulation + 1
        self._batches: list[_Batch] = []
        self._has_ended = False

    def note(self, batch: Any) -> None:
        self.check()
        if len(self._batches) <= max(self._done, self._lookahead):
            self._batches.append(_Batch(batch))

    def restart(self) -> None:
        """Forget the watched batches, since the loader will give them again."""
        self.close()
        self._batches, self._has_ended = [], False

    def check(self, *, trains: bool = False) -> None:
        if not self._batches or not (first := self._batches[0]).tensors_are_gone:
            return
        # A script may look at a batch before it skips it. Then only the count tells.
        is_past_the_end = self._has_ended and self._lead and first.is_gone
        too_many = trains and len(self._batches) > max(0 if is_past_the_end else self._done, self._lookahead)
        if too_many or (first.tensors and not first.was_used and not first.has_text):
            self._refuse()

    def check_at_end(self, *, has_evaluated: bool) -> None:
        """Check for skipping when the epoch ends before any training: it may be shorter than the skip."""
        self.check()
        self._has_ended = bool(self._batches)
        if self._lead and len(self._batches) >= self._lead:
            first, is_in_loop_variable = self._batches[0], len(self._batches) == 1
            if (first.is_gone or is_in_loop_variable) and not (first.was_used and has_evaluated):
                self._refuse()

    def _refuse(self) -> NoReturn:
        raise UsageError(
            f"The script skips batches after load_checkpoint(), but the loader has already resumed after batch "
            f"{self._done} of its epoch, so they would be lost. Remove the skipping. Or, to keep it, rewind the "
            'loader after the load: loader.load_state_dict(loader.state_dict() | {"position": 0}).'
        )

    def close(self) -> None:
        for reference in (reference for batch in self._batches for reference in batch.tensors):
            if isinstance(tensor := reference(), _Untouched):
                _touch(tensor)
