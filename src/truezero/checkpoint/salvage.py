"""Lets a save that cannot be repeated, such as the one before preemption, leave out what it cannot store."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from truezero.errors import RankError, TruezeroError

T = TypeVar("T")

_left_out: ContextVar[list[str] | None] = ContextVar("left_out", default=None)


@contextlib.contextmanager
def leaving_out() -> Iterator[list[str]]:
    """Yield a list that gets the reason for each part that this rank leaves out."""
    reasons: list[str] = []
    token = _left_out.set(reasons)
    try:
        yield reasons
    finally:
        _left_out.reset(token)


def optional(part: Callable[[], T]) -> T | None:
    """The result of `part`. Inside `leaving_out`, None if it raises."""
    try:
        return part()
    except Exception as error:
        if (reasons := _left_out.get()) is None or isinstance(error, RankError):
            raise
        reasons.append(str(error) if isinstance(error, TruezeroError) else f"{type(error).__name__}: {error}.")
        return None
