"""The loader that `initialize(training_data=...)` returns, and one that never ends."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, cycle, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from truezero.errors import UsageError
from truezero.skipping import SkipWatch

__all__ = ["DistributedLoader", "RepeatingLoader"]


class DistributedLoader:
    """Deals one order of the samples out to the ranks, so that a position in it means the same for any rank count.

    The order is that of torch's `DistributedSampler`, new in each epoch. Every rank gets the same number of batches;
    to make it so, the last one is filled up with the epoch's first samples. An iterable dataset is not shuffled, and
    must give every rank the same stream. A `sampler` is taken to yield this rank's share already.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        batch_size: int,
        rank: int,
        world_size: int,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        pin_memory: bool = False,
        num_workers: int = 0,
        sampler: Iterable[Any] | None = None,
        count_passes: Callable[[], int] = lambda: 0,
    ) -> None:
        """`count_passes` gives the engine's backward passes so far, which tell the batches that were trained on."""
        self._is_stream = isinstance(dataset, IterableDataset)
        if self._is_stream and sampler is not None:
            raise UsageError("An iterable dataset has no indices to sample. Leave the sampler out.")
        if not self._is_stream and not (hasattr(dataset, "__getitem__") and (sampler or hasattr(dataset, "__len__"))):
            raise UsageError(f"training_data is a {type(dataset).__name__}. Pass a torch Dataset or IterableDataset.")
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.collate_fn = collate_fn or default_collate
        self._rank, self._world_size = rank, world_size
        self._pin_memory, self._num_workers = pin_memory, num_workers
        self._hands = world_size if sampler is None else 1  # How many ranks the order is dealt to here.
        own_order = sampler is None and not self._is_stream
        self.data_sampler: Any = DistributedSampler(dataset, num_replicas=1, rank=0) if own_order else sampler

        self._epoch = getattr(self.data_sampler, "epoch", 0)
        self._start = 0  # Where the current pass began, and
        self._position = 0  # how far it has come, in samples over all ranks.
        self._batches: Iterator[Any] | None = None
        self._count_passes = count_passes
        self._passes_at_draws = (0, 0)  # When the last two batches were drawn.
        self._watch: SkipWatch | None = None

    def __len__(self) -> int:
        per_rank = math.ceil(len(self.dataset if self._is_stream else self.data_sampler) / self._hands)
        return per_rank // self.batch_size if self.drop_last else math.ceil(per_rank / self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        if self._position > self._start + self._samples_per_batch:  # The last pass was left early.
            self._move_to(self._epoch + 1, 0, unless_script_has=True)
        else:  # A look at one batch, perhaps by one rank alone, must not move that rank on.
            if self._watch and self._position > self._start:
                self._watch.restart()
            self._move_to(self._epoch, self._start, unless_script_has=True)
        return self._until_the_epoch_ends()

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next pass. A loaded position within that same epoch is kept."""
        if epoch != self._epoch:
            self._stop_watching()
        self._move_to(epoch, self._start if epoch == self._epoch else 0)

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self._epoch, "position": self._position}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next batch is the one after `state`, also for an iterator that is under way."""
        self._stop_watching()
        self._move_to(state["epoch"], state["position"])

    def state_for_checkpoint(self) -> dict[str, int]:
        """Without a batch that has been drawn but not yet trained on, which the resumed run must get again."""
        before_last, at_last = self._passes_at_draws
        is_pending = before_last < at_last == self._count_passes() and self._position > self._start
        return {"epoch": self._epoch, "position": self._position - self._samples_per_batch * is_pending}

    def resume(self, state: Mapping[str, int], accumulation: int) -> None:
        self.load_state_dict(state)
        self._passes_at_draws = (self._count_passes(),) * 2
        if state["epoch"] or state["position"]:
            self._watch = SkipWatch(state["position"] // self._samples_per_batch, accumulation + 1)

    def check_resumed(self) -> None:
        """Raise if the script has begun to train after skipping batches that the loader had skipped already."""
        if self._watch and self._count_passes() > self._passes_at_draws[1]:
            self._watch.check(trains=True)
            self._stop_watching()

    def _stop_watching(self) -> None:
        watch, self._watch = self._watch, None
        if watch:
            watch.close()

    @property
    def _samples_per_batch(self) -> int:
        return self.batch_size * self._world_size

    def _move_to(self, epoch: int, position: int, *, unless_script_has: bool = False) -> None:
        chosen = getattr(self.data_sampler, "epoch", self._epoch)
        if unless_script_has and chosen != self._epoch:  # Scripts call the sampler's own set_epoch.
            epoch, position = chosen, 0
            self._stop_watching()
        self._epoch, self._start, self._position, self._batches = epoch, position, position, None
        for source in (self.data_sampler, self.dataset if self._is_stream else None):
            if hasattr(source, "set_epoch"):
                source.set_epoch(epoch)  # type: ignore[union-attr]

    def _until_the_epoch_ends(self) -> Iterator[Any]:
        while True:
            if self._batches is None:
                self._batches = iter(self._torch_loader())
            try:
                batch = next(self._batches)
            except StopIteration:
                if self._watch:
                    self._watch.check()
                self._move_to(self._epoch + 1, 0)
                return
            self.check_resumed()
            if self._watch:
                self._watch.note(batch)
            self._passes_at_draws = self._passes_at_draws[1], self._count_passes()
            self._position += self._samples_per_batch
            yield batch

    def _torch_loader(self) -> DataLoader[Any]:
        # Without a generator of its own, a DataLoader draws its workers' seed from the global one.
        seed = hash((torch.initial_seed(), self._epoch, self._position, self._rank)) % 2**63
        common: dict[str, Any] = {"generator": torch.Generator().manual_seed(seed)}
        output: dict[str, Any] = {"collate_fn": self.collate_fn, "pin_memory": self._pin_memory, **common}
        if self._is_stream:
            samples = DataLoader(self.dataset, None, num_workers=self._num_workers, collate_fn=_unchanged, **common)
            return DataLoader(_Stream(self._deal(samples)), None, **output)
        # With workers, torch calls iter() on the batch sampler twice, which leaves a generator as it is.
        indices = self._deal(self.data_sampler)
        return DataLoader(self.dataset, batch_sampler=indices, num_workers=self._num_workers, **output)

    def _deal(self, order: Iterable[Any]) -> Iterator[list[Any]]:
        """This rank's batches from the current position on."""
        items = iter(order)
        first = list(islice(items, self._hands))
        rest = islice(chain(first, items), self._position * self._hands // self._world_size, None)
        while dealt := list(islice(rest, self.batch_size * self._hands)):
            dealt += islice(cycle(first), -len(dealt) % self._hands)
            batch = dealt[self._rank % self._hands :: self._hands]
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch


def _unchanged(sample: Any) -> Any:
    return sample


class _Stream(IterableDataset[Any]):
    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return self._items


class RepeatingLoader:
    """An iterator that starts `loader` again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._batches: Iterator[Any] = iter(())

    def __iter__(self) -> "RepeatingLoader":
        return self

    def __next__(self) -> Any:
        for _ in range(3):  # This pass may be over, and the next may resume at the very end of an epoch.
            try:
                return next(self._batches)
            except StopIteration:
                self._batches = iter(self.loader)
        raise UsageError("The loader gives no batches. Check that its dataset holds at least one whole batch.")
