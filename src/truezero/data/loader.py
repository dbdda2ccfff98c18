"""The loader, with its position in the data."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from truezero import log
from truezero.core.step_state import StepState
from truezero.data.dealing import Dealer, StreamDealer
from truezero.data.digests import content_digest
from truezero.data.history import DrawHistory, Place
from truezero.data.passes import GoBack, Iteration, Passes
from truezero.data.skipping import SkipWatch
from truezero.errors import UsageError


class DistributedLoader:
    """Deals one order of the samples out to the ranks, so that a position in it means the same for any rank count.

    The order is that of torch's `DistributedSampler`, new in each epoch. Every rank gets the same number of batches;
    to make it so, the last one is filled up with the epoch's first samples. An iterable dataset is not shuffled, and
    may shard itself. A `sampler` is taken to yield this rank's share already.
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
        step_state: StepState | None = None,
        all_gather: Callable[[Any], list[Any]] = lambda value: [value],
    ) -> None:
        """The engine's `accumulation` tells which batches were trained on. All ranks call `all_gather`."""
        self._is_stream = isinstance(dataset, IterableDataset)
        if self._is_stream and sampler is not None:
            raise UsageError("An iterable dataset has no indices to sample. Leave the sampler out.")
        if not self._is_stream and not (hasattr(dataset, "__getitem__") and (sampler or hasattr(dataset, "__len__"))):
            raise UsageError(f"training_data is a {type(dataset).__name__}. Pass a torch Dataset or IterableDataset.")
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.collate_fn = collate_fn or default_collate
        self._rank, self._world_size = rank, world_size
        self._pin_memory, self._num_workers = pin_memory, num_workers
        ranks = world_size if sampler is None else 1
        self._dealer = Dealer(batch_size, rank % ranks, ranks, drop_last)
        self._stream, self._all_gather = StreamDealer(self._dealer, all_gather, in_workers=num_workers > 0), all_gather
        own_order = sampler is None and not self._is_stream
        self.data_sampler: Any = DistributedSampler(dataset, num_replicas=1, rank=0) if own_order else sampler

        self._epoch = getattr(self.data_sampler, "epoch", 0)
        # Where the current pass began and how far it has come, in samples over all ranks.
        self._start = self._position = 0
        self._batches: Iterator[Any] | None = None
        self._step_state = step_state or StepState(1)
        self._history = DrawHistory(self._step_state)
        self._passes = Passes(self._step_state, self._bookmark)
        # What an indexed data set was last identified as, and the identity of the stream that a loaded position is in.
        self._identity: dict[str, Any] = {}
        self._saved_stream: Mapping[str, Any] | None = None
        self._watch: SkipWatch | None = None
        self._has_evaluated_since_load = False

    def __len__(self) -> int:
        ranks = 1 if self._stream.is_sharded else self._dealer.ranks
        per_rank = math.ceil(len(self.dataset if self._is_stream else self.data_sampler) / ranks)
        return per_rank // self.batch_size if self.drop_last else math.ceil(per_rank / self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        this_pass = self._passes.begin(is_under_way=self._batches is not None)
        if self._position > self._start + self._samples_per_batch:  # The last pass was left early.
            self._move_to(self._epoch + 1, 0, unless_script_has=True)
        else:  # A look at one batch, perhaps by one rank alone, must not move that rank on.
            if self._watch and self._position > self._start:
                self._watch.restart()
            self._move_to(self._epoch, self._start, unless_script_has=True)
        return self._until_the_epoch_ends(this_pass)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next pass. A loaded position within that same epoch is kept."""
        if epoch != self._epoch:
            self._stop_watching()
        self._move_to(epoch, self._start if epoch == self._epoch else 0)

    def set_batch_size(self, batch_size: int) -> None:
        """The next batch has this size, and goes on from the same position."""
        if batch_size == self.batch_size:
            return
        if self._is_stream and self._batches is not None:
            raise UsageError("A stream's batch size cannot change in mid-epoch. Set it between two epochs.")
        self.batch_size, self._batches = batch_size, None
        self._dealer = self._stream.dealer = dataclasses.replace(self._dealer, batch_size=batch_size)

    def state_dict(self) -> dict[str, Any]:
        """The epoch, the position in it, and under "data" what tells this data set from others."""
        return self._with_identity(self._place())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next batch is the one after `state`, also for an iterator that is under way.

        The state of other data starts the loader afresh. A stream shows that only when its first batch is drawn.
        """
        self._load(state, fits=self._fits(state))

    def _load(self, state: Mapping[str, Any], *, fits: bool) -> None:
        self._stop_watching()
        self._passes.forget()
        if not fits:
            _warn_of_other_data(state["epoch"], state["position"])
        self._move_to(*((state["epoch"], state["position"]) if fits else (0, 0)))
        self._saved_stream = state.get("data") if self._is_stream else None

    def state_for_checkpoint(self) -> dict[str, Any]:
        """The loader's state before the first batch that was not trained on, which the resumed run must get again."""
        self._passes.return_to_training()
        return self._with_identity(self._history.first_untrained() or self._place()) | {"lead": self._history.lead}

    def resume(self, state: Mapping[str, Any], accumulation: int) -> None:
        """All ranks call this with rank 0's state. Each may have a data set of its own, so one match is enough."""
        self._load(state, fits=any(self._all_gather(self._fits(state))))
        self._history.restart(state.get("lead"))
        self._has_evaluated_since_load = False
        if self._epoch or self._position:
            self._watch = SkipWatch(self._position // self._samples_per_batch, state.get("lead"), accumulation)

    def check_resumed(self) -> None:
        """Raise if the script has begun to train after skipping batches that the loader had skipped already."""
        if self._watch and self._history.has_trained:
            self._watch.check(trains=True)
            self._stop_watching()

    def _bookmark(self) -> GoBack:
        """Keep the running pass as it is. The next one gets copies of what it would change."""
        epoch, kept = self._epoch, (self._start, self._position, self._batches, self._saved_stream)
        helpers = self._stream, self._history
        self._stream, self._history = copy.copy(self._stream), self._history.copy()

        def go_back() -> None:
            self._begin_pass(epoch, 0)
            self._start, self._position, self._batches, self._saved_stream = kept
            self._stream, self._history = helpers

        return go_back

    def _place(self) -> Place:
        place: Place = {"epoch": self._epoch, "position": self._position}
        if self._is_stream:
            place["data"] = self._stream.identity if self._batches is not None else self._saved_stream
        return place

    def _with_identity(self, place: Place) -> Place:
        return place if self._is_stream else place | {"data": self._indexed_identity()}

    def _indexed_identity(self) -> dict[str, Any]:
        length = len(self.dataset) if hasattr(self.dataset, "__len__") else None
        if not self._identity or self._identity["length"] != length:
            self._identity = {"length": length, "content": content_digest(self.dataset)}
        return dict(self._identity)

    def _fits(self, state: Mapping[str, Any]) -> bool:
        """Whether a state may be one of this data set. `StreamDealer` decides that for a stream."""
        if self._is_stream or not (state["epoch"] or state["position"]):
            return True
        if (saved := state.get("data")) is None:  # Then only a position beyond the end tells.
            return (
                not hasattr(self.data_sampler, "__len__")
                or state["position"] <= (len(self) + 1) * self._samples_per_batch
            )
        own = self._indexed_identity()
        contents = {own["content"], saved.get("content")} - {None}
        return saved.get("length") == own["length"] and len(contents) <= 1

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
        if (epoch, position) != (self._epoch, self._position):
            self._history.forget_draws()
            self._saved_stream = None
        self._begin_pass(epoch, position)

    def _begin_pass(self, epoch: int, position: int) -> None:
        self._epoch, self._start, self._position, self._batches = epoch, position, position, None
        for source in (self.data_sampler, self.dataset if self._is_stream else None):
            if hasattr(source, "set_epoch"):
                source.set_epoch(epoch)  # type: ignore[union-attr]

    def _until_the_epoch_ends(self, this_pass: Iteration) -> Iterator[Any]:
        try:
            yield from self._draws(this_pass)
        finally:
            self._passes.close(this_pass)

    def _draws(self, this_pass: Iteration) -> Iterator[Any]:
        forward_passes = self._step_state.forward_passes
        while True:
            self._passes.resume(this_pass)
            if self._batches is None:
                self._batches = iter(self._torch_loader())
            try:
                batch = next(self._batches)
            except StopIteration:
                self._end_epoch(forward_passes)
                return
            self.check_resumed()
            if self._watch:
                self._watch.note(batch)
            self._history.note_draw(self._place())
            self._position += self._samples_per_batch
            yield batch

    def _end_epoch(self, forward_passes_before: int) -> None:
        self.check_resumed()
        if self._watch and self._step_state.forward_passes == forward_passes_before:
            self._watch.check_at_end(has_evaluated=not torch.is_grad_enabled())
        elif self._watch and self._start and not self._has_evaluated_since_load:
            self._has_evaluated_since_load = True  # The rest of the epoch is still to be trained on.
            self._watch.restart()
            self._history.forget_draws()
            self._begin_pass(self._epoch, self._start)
            return
        self._saved_stream = None
        self._begin_pass(self._epoch + 1, 0)
        self._history.note_draw(self._place(), has_ended=True)

    def _generator(self) -> torch.Generator:
        # Without a generator of its own, a DataLoader draws its workers' seed from the global one. A stream gets the
        # same seed on all ranks and after a resume, so that it can be the same stream.
        seeds = (torch.initial_seed(), self._epoch, *(() if self._is_stream else (self._position, self._rank)))
        return torch.Generator().manual_seed(hash(seeds) % 2**63)

    def _samples(self) -> Iterator[Any]:
        options: dict[str, Any] = {"num_workers": self._num_workers, "generator": self._generator()}
        return iter(DataLoader(self.dataset, None, collate_fn=_unchanged, **options))

    def _torch_loader(self) -> DataLoader[Any]:
        output: dict[str, Any] = {"collate_fn": self.collate_fn, "pin_memory": self._pin_memory}
        output["generator"] = self._generator()
        if self._is_stream:
            batches, fits = self._stream.open(_Stream(self._samples), self._position, self._saved_stream)
            if not fits:
                _warn_of_other_data(self._epoch, self._position)
                self._start = self._position = 0
                self._stop_watching()
            return DataLoader(_Stream(lambda: batches), None, **output)
        # With workers, torch calls iter() on the batch sampler twice, which leaves a generator as it is.
        indices = self._dealer.deal(self.data_sampler, self._position * self._dealer.ranks // self._world_size)
        return DataLoader(self.dataset, batch_sampler=indices, num_workers=self._num_workers, **output)


def _warn_of_other_data(epoch: int, position: int) -> None:
    log.warn(
        "The saved position belongs to other data, or to a stream in another order, so the loader starts at the "
        "beginning. To go on from that position anyway, call "
        f'loader.load_state_dict({{"epoch": {epoch}, "position": {position}}}) after the load.'
    )


def _unchanged(sample: Any) -> Any:
    return sample


class _Stream(IterableDataset[Any]):
    def __init__(self, begin: Callable[[], Iterator[Any]]) -> None:
        self._begin = begin

    def __iter__(self) -> Iterator[Any]:
        return self._begin()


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
