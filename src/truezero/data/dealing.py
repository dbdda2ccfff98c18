"""Cuts a sequence of samples, or of their indices, into one rank's batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import Any

import torch

from truezero import generators, log
from truezero.data.digests import digest
from truezero.errors import UsageError


@dataclass(frozen=True)
class Dealer:
    """Deals one order out to `ranks` ranks in turn, and keeps the batches of `rank`."""

    batch_size: int
    rank: int
    ranks: int
    drop_last: bool

    def deal(self, order: Iterable[Any], start: int) -> Iterator[list[Any]]:
        """The batches after the first `start` items. The last is filled up until all ranks' are equally large."""
        items = iter(order)
        first = list(islice(items, self.ranks))
        rest = islice(chain(first, items), start, None)
        while dealt := list(islice(rest, self.batch_size * self.ranks)):
            dealt += islice(cycle(first), -len(dealt) % self.ranks)
            batch = dealt[self.rank :: self.ranks]
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch


class _Opening:
    """A stream's first samples, the `rest`, and the random state that the first came from."""

    def __init__(self, samples: Iterable[Any], count: int, *, in_workers: bool) -> None:
        self.samples, self._count, self._in_workers = samples, count, in_workers
        self._states = generators.capture()
        self.rest = iter(samples)
        self.first = list(islice(self.rest, count))
        self.digest = ""
        pairs = ((digest(self._states[name]), digest(new)) for name, new in generators.capture().items())
        # What the samples' randomness came from: torch's seed in workers, or else each generator that the read used.
        self.seeds = [torch.initial_seed()] if in_workers else [old for old, new in pairs if old != new]

    def digest_under_a_fixed_seed(self) -> str | None:
        """Read the first samples again. None if the stream does not repeat itself even under its own seeds."""
        if not self._in_workers:  # Workers read a copy of the data set, so their read consumed nothing.
            with generators.starting_from(self._states):
                again = list(islice(self.samples, self._count))
            if digest(again) != self.digest:
                self.rest = chain(again, self.rest)  # It may be readable only once.
                return None
        with generators.seeded(0):
            return digest(list(islice(self.samples, self._count)))


class StreamDealer:
    """Makes this rank's batches from an `IterableDataset`.

    A stream that is the same on all ranks is dealt out. One that differs is sharded already, and each rank takes all of
    its own. The ranks compare their first samples only at the second batch, so that one rank alone may look at the
    first. The first batch is therefore always dealt, and a sharded stream then yields the samples that it passed over.
    """

    def __init__(self, dealer: Dealer, all_gather: Callable[[Any], list[Any]], *, in_workers: bool) -> None:
        self.dealer, self._all_gather, self._in_workers = dealer, all_gather, in_workers
        # None until the ranks have compared.
        self.is_sharded: bool | None = None
        # The digests of this epoch's first sample: this rank's, or every rank's of a sharded stream.
        self._heads: list[str] = []

    @property
    def identity(self) -> dict[str, Any]:
        """Identifies the stream in a checkpoint, so that a saved position is not applied to another."""
        return {"ranks": self.dealer.ranks, "first_samples": self._heads}

    def open(self, samples: Iterable[Any], start: int, saved: Mapping[str, Any] | None) -> tuple[Iterator[Any], bool]:
        """The batches from `start` on, and True. If `saved` is another stream's identity: all batches, and False."""
        opening = _Opening(samples, self.dealer.batch_size * self.dealer.ranks, in_workers=self._in_workers)
        self._heads = [digest(opening.first[:1])]
        if self.is_sharded is not False:  # Taken now, since a script may change the samples of the first batch.
            opening.digest = digest(opening.first)
        if start:
            self._compare(opening)
        fits = not start or saved is None or self._is_same_stream(saved)
        return self._batches(opening, start * fits, has_compared=bool(start)), fits

    def _is_same_stream(self, saved: Mapping[str, Any]) -> bool:
        heads = saved.get("first_samples")
        if heads is None or not self.is_sharded:
            return heads == self._heads
        return saved["ranks"] == self.dealer.ranks and set(heads) <= set(self._heads)

    def _compare(self, opening: _Opening) -> None:
        """All ranks call this. It communicates unless the stream is known to be the same on all."""
        if self.is_sharded is False:
            return
        reports = self._all_gather((self.dealer.rank, opening.digest, self._heads[0]))
        by_rank = {rank: (found, head) for rank, found, head in sorted(reports)}
        if any(by_rank[rank][0] != found for rank, found, _ in reports):
            raise UsageError(
                "The stream gives other samples to ranks that work on one batch together. Shard it by "
                "truezero.utils.groups.get_data_parallel_rank(), or give all ranks the same stream."
            )
        if self.is_sharded is None:
            differs = len({found for found, _ in by_rank.values()}) > 1
            if differs:
                self._refuse_if_only_seeds_differ(opening)
                log.warn(
                    "The stream gives each rank other samples, so each rank takes all of its own. If it is meant to be "
                    "one stream that the loader divides, seed its own generators alike on all ranks."
                )
            self.is_sharded = differs
        if self.is_sharded:
            self._heads = [head for _, head in by_rank.values()]

    def _refuse_if_only_seeds_differ(self, opening: _Opening) -> None:
        """Raise for an unsharded stream that the ranks shuffle differently.

        Taken whole, it would give each sample once for each rank. Dealt out, it would repeat some and lose others.
        """
        seeds = self._all_gather(opening.seeds)
        if all(each == seeds[0] for each in seeds):
            return
        found = set(self._all_gather(opening.digest_under_a_fixed_seed()))
        if len(found) == 1 and None not in found:
            raise UsageError(
                "The stream differs between ranks only by the random numbers that it draws, so an epoch would not see "
                "each sample once. Shard it by rank, or seed random, numpy and torch alike on all ranks. A stream that "
                "is meant to sample at random can also take a generator of its own, seeded by rank."
            )

    def _batches(self, opening: _Opening, start: int, *, has_compared: bool) -> Iterator[list[Any]]:
        dealer, first = self.dealer, opening.first
        given = [] if start else list(dealer.deal(first, 0))
        yield from given
        if not has_compared:
            self._compare(opening)
        items = opening.rest
        if not self.is_sharded:
            yield from dealer.deal(chain(first, items), start or len(first))
            return
        left = [sample for at, sample in enumerate(first) if at % dealer.ranks != dealer.rank or not (start or given)]
        rest = islice(chain(left, items), max(0, start // dealer.ranks - dealer.batch_size), None)
        yield from self._filled_up(rest, chain(opening.samples, cycle(first)))

    def _filled_up(self, own: Iterator[Any], again: Iterator[Any]) -> Iterator[list[Any]]:
        """Batches until every rank's shard has ended. A rank with a shorter one starts it `again`."""
        while True:
            batch = list(islice(own, self.dealer.batch_size))
            size = max(self._all_gather(len(batch)))
            if not size or (self.dealer.drop_last and size < self.dealer.batch_size):
                return
            yield batch + list(islice(again, size - len(batch)))
