"""Makes a fault that one rank meets an error on all of them."""

from collections.abc import Callable
from typing import TypeVar

from truezero.core.runtime import runtime
from truezero.errors import CheckpointError, RankError, TruezeroError

T = TypeVar("T")


def gathered(label: str, work: Callable[[], T]) -> list[T]:
    """Run `work`, which must not communicate, and return every rank's small result. If any fails, all raise."""
    result, cause, fault = None, None, None
    try:
        result = work()
    except RankError:
        raise
    except Exception as error:
        cause, fault = error, str(error) if isinstance(error, TruezeroError) else f"{type(error).__name__}: {error}"
    outcomes = runtime.all_gather_object(label, (fault, result))
    faults = [(rank, fault) for rank, (fault, _) in enumerate(outcomes) if fault is not None]
    if faults:
        rank, message = faults[0]
        everywhere = [fault for _, fault in faults] == [message] * len(outcomes)
        raise CheckpointError(message if everywhere else f"On rank {rank}: {message}") from cause
    return [result for _, result in outcomes]


def together(label: str, work: Callable[[], T]) -> T:
    """Like `gathered`, but each rank keeps its result to itself."""
    kept: list[T] = []
    gathered(label, lambda: kept.append(work()))
    return kept[0]


def on_first_rank(label: str, work: Callable[[], T]) -> T:
    """Run `work` on rank 0, and give its small result or its error to all."""
    results = gathered(label, lambda: [work()] if runtime.world.rank == 0 else [])
    return results[0][0]
