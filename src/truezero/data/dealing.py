"""Cuts a sequence of samples, or of their indices, into one rank's batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import Any

from truezero import log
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


class StreamDealer:
    """Deals out a stream that is the same on all ranks. Of a sharded one, which differs, each rank takes all.

    The ranks find out which it is by comparing their first samples. They do that at the second batch, so that one rank
    alone may look at the first. So the first batch is always dealt, and a sharded stream goes on with what that left.
    """

    def __init__(self, dealer: Dealer, all_gather: Callable[[Any], list[Any]]) -> None:
        self._dealer, self._all_gather = dealer, all_gather
        # None until the ranks have compared.
        self.is_sharded: bool | None = None
        # The digests of this epoch's first sample: this rank's, or every rank's of a sharded stream.
        self._heads: list[str] = []

    @property
    def identity(self) -> dict[str, Any]:
        """What a saved position belongs to."""
        return {"ranks": self._dealer.ranks, "first_samples": self._heads}

    def open(self, samples: Iterable[Any], start: int, saved: Mapping[str, Any] | None) -> tuple[Iterator[Any], bool]:
        """The batches from `start` on, and True. If `saved` is another stream's identity: all batches, and False."""
        items = iter(samples)
        first = list(islice(items, self._dealer.batch_size * self._dealer.ranks))
        self._heads = [digest(first[:1])]
        # Taken now, since a script may change the samples of the first batch.
        first_digest = digest(first) if self.is_sharded is not False else ""
        if start:
            self._compare(first_digest)
        fits = not start or saved is None or self._is_same_stream(saved)
        return self._batches(samples, first, items, start * fits, None if start else first_digest), fits

    def _is_same_stream(self, saved: Mapping[str, Any]) -> bool:
        heads = saved.get("first_samples")
        if heads is None or not self.is_sharded:
            return heads == self._heads
        return saved["ranks"] == self._dealer.ranks and set(heads) <= set(self._heads)

    def _compare(self, first_digest: str) -> None:
        """All ranks call this. It communicates unless the stream is known to be the same on all."""
        if self.is_sharded is False:
            return
        reports = self._all_gather((self._dealer.rank, first_digest, self._heads[0]))
        by_rank = {rank: (found, head) for rank, found, head in sorted(reports)}
        if any(by_rank[rank][0] != found for rank, found, _ in reports):
            raise UsageError(
                "The stream gives other samples to ranks that work on one batch together. Shard it by "
                "truezero.utils.groups.get_data_parallel_rank(), or give all ranks the same stream."
            )
        if self.is_sharded is None:
            self.is_sharded = len({found for found, _ in by_rank.values()}) > 1
            if self.is_sharded:
                log.warn(
                    "The stream gives each rank other samples, so each rank takes all of its own. If it is meant to be "
                    "one stream that the loader divides, seed its shuffling and augmentation alike on all ranks."
                )
        if self.is_sharded:
            self._heads = [head for _, head in by_rank.values()]

    def _batches(
        self, samples: Iterable[Any], first: list[Any], items: Iterator[Any], start: int, to_compare: str | None
    ) -> Iterator[list[Any]]:
        dealer = self._dealer
        given = [] if start else list(dealer.deal(first, 0))
        yield from given
        if to_compare is not None:
            self._compare(to_compare)
        if not self.is_sharded:
            yield from dealer.deal(chain(first, items), start or len(first))
            return
        left = [sample for at, sample in enumerate(first) if at % dealer.ranks != dealer.rank or not (start or given)]
        rest = islice(chain(left, items), max(0, start // dealer.ranks - dealer.batch_size), None)
        yield from self._filled_up(rest, chain(samples, cycle(first)))

    def _filled_up(self, own: Iterator[Any], again: Iterator[Any]) -> Iterator[list[Any]]:
        """Batches until every rank's shard has ended. A rank with a shorter one starts it `again`."""
        while True:
            batch = list(islice(own, self._dealer.batch_size))
            size = max(self._all_gather(len(batch)))
            if not size or (self._dealer.drop_last and size < self._dealer.batch_size):
                return
            yield batch + list(islice(again, size - len(batch)))
