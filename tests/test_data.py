import json
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from truezero.data import DistributedLoader, RepeatingLoader
from truezero.errors import UsageError


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


def loader(dataset=range(23), rank=0, ranks=1, batch_size=2, **options):
    return DistributedLoader(dataset, batch_size=batch_size, rank=rank, world_size=ranks, collate_fn=list, **options)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("length", "ranks"), [(23, 1), (23, 3), (24, 3), (19, 3), (1, 4)])
def test_equals_torchs_distributed_sampler(length, ranks, drop_last):
    for rank in range(ranks):
        ours = loader(range(length), rank, ranks, drop_last=drop_last)
        sampler = DistributedSampler(range(length), ranks, rank)
        theirs = DataLoader(range(length), 2, sampler=sampler, collate_fn=list, drop_last=drop_last)
        assert len(ours) == len(theirs)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            assert list(ours) == list(theirs)


def test_stream_is_dealt_out_evenly():
    assert [list(loader(Stream(7), rank, 3)) for rank in range(3)] == [[[0, 3], [6]], [[1, 4], [0]], [[2, 5], [1]]]
    assert [list(loader(Stream(7), rank, 3, drop_last=True)) for rank in range(3)] == [[[0, 3]], [[1, 4]], [[2, 5]]]


@pytest.mark.parametrize(
    "options",
    [{}, {"dataset": Stream(23)}, {"sampler": DistributedSampler(range(23), 3, 1, seed=5)}],
    ids=["indexed", "stream", "sampler"],
)
def test_resumes_after_any_batch(options):
    def fresh():
        if "sampler" in options:
            options["sampler"].set_epoch(0)
        return loader(rank=1, ranks=3, **options)

    first = fresh()
    run = [(batch, json.dumps(first.state_dict())) for batch in islice(RepeatingLoader(first), 13)]
    for index, (_, state) in enumerate(run[:-1]):
        resumed = fresh()
        batches = RepeatingLoader(resumed)
        resumed.load_state_dict(json.loads(state))
        assert list(islice(batches, 12 - index)) == [batch for batch, _ in run[index + 1 :]]


@pytest.mark.parametrize("dataset", [range(24), Stream(24)], ids=["indexed", "stream"])
def test_resumes_on_another_rank_count(dataset):
    seen = []
    for rank in range(2):
        before = loader(dataset, rank, 2, batch_size=3)
        seen += [sample for batch in islice(before, 2) for sample in batch]
    for rank in range(3):
        after = loader(dataset, rank, 3, batch_size=1)
        after.load_state_dict(before.state_dict())
        seen += [sample for batch in after for sample in batch]
    assert sorted(seen) == list(range(24))


def test_loading_moves_an_iterator_that_is_under_way():
    data = loader()
    batches = iter(data)
    next(batches)
    state = data.state_dict()
    expected = list(islice(batches, 3))
    data.load_state_dict(state)
    assert list(islice(batches, 3)) == expected


def test_a_peek_changes_nothing_and_leaving_early_starts_a_new_epoch():
    reference, data = loader(), loader()
    first, second = list(reference), list(reference)
    assert next(iter(data)) == first[0]
    assert list(islice(data, 3)) == first[:3]
    assert list(data) == second != first


def test_script_may_choose_the_epoch():
    sampler = DistributedSampler(range(23), 1, 0)
    sampler.set_epoch(7)
    expected = list(DataLoader(range(23), 2, sampler=sampler, collate_fn=list))
    by_loader, by_sampler = loader(), loader()
    by_loader.set_epoch(7)
    by_sampler.data_sampler.set_epoch(7)
    assert list(by_loader) == list(by_sampler) == expected


@pytest.mark.parametrize("dataset", [range(9), Stream(9)], ids=["indexed", "stream"])
def test_workers_change_neither_batches_nor_position_nor_the_global_rng(dataset):
    rng = torch.get_rng_state()
    data = DistributedLoader(dataset, batch_size=2, rank=1, world_size=2, num_workers=1)
    found = [(batch.tolist(), data.state_dict()["position"]) for batch in data]
    assert found == list(zip(loader(dataset, 1, 2), [4, 8, 12], strict=True))
    assert torch.equal(rng, torch.get_rng_state())


def test_errors():
    with pytest.raises(UsageError, match="no batches"):
        next(RepeatingLoader(loader(range(1), drop_last=True)))
    with pytest.raises(UsageError, match="training_data is a DataLoader"):
        loader(DataLoader(range(3)))
    with pytest.raises(UsageError, match="Leave the sampler out"):
        loader(Stream(3), sampler=[0])
