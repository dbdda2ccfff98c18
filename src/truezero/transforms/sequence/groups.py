"""The process-wide state of sequence parallelism."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import torch.distributed as dist

from truezero.core.runtime import runtime
from truezero.distributed.group import Group


class SequenceGroups:
    """The groups of ranks that share sequences. There is one instance, `groups`, since DeepSpeed's are global too."""

    def __init__(self) -> None:
        # By their ranks, since an operator's arguments cannot be objects.
        self.by_ranks: dict[tuple[int, ...], Group] = {}
        # The name of the module that is computing a slice. As an argument it would give each block a graph of its own.
        self.computing: str | None = None
        # By their ranks: how many exchanges each group has made.
        self.exchanges: Counter[tuple[int, ...]] = Counter()
        # In backward: the exchange of forward whose gradient is being exchanged. Compiled code does not know it.
        self.transposing: str | None = None
        # What the script has set up through DeepSpeed's Ulysses: its process group, and when attention is split.
        self.of_script: Any = None
        self.ulysses_attention: Literal["always", "in training"] | None = None

    def adopt(self, group: Any) -> tuple[int, ...]:
        """Let exchanges use a process group of the script's. Returns its ranks."""
        ranks = tuple(dist.get_process_group_ranks(group))
        self.by_ranks[ranks] = runtime.connect().wrap(group, ranks)
        return ranks

    def meet(self, ranks: Sequence[int], activity: str, value: Any = None) -> list[Any]:
        """Each rank's `value`, once all are here. Ranks that are in different modules get an error."""
        values = runtime.executor.rendezvous(activity, value, members=ranks, key=self.computing)
        return [values[rank] for rank in ranks]


groups = SequenceGroups()
