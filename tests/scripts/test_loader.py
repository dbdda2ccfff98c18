"""Across saves and loads, a loop over the engine's loader trains on every sample of an epoch."""

import random
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import Dataset, IterableDataset

import truezero
from support.pool import pooled
from support.training import config, seeded, sgd
from truezero.core.step_state import StepState
from truezero.data import DistributedLoader, RepeatingLoader
from truezero.errors import UsageError


def begin(data, folder=None):
    """The batches are lists of samples, which are numbers or their text."""
    model = seeded(lambda: nn.Linear(1, 3))
    options = {"optimizer": sgd(model), "config": config(2), "training_data": data, "collate_fn": list}
    engine, _, loader, _ = truezero.initialize(model=model, **options)
    if folder:
        engine.load_checkpoint(folder)
    return engine, loader


def fit(engine, batches):
    seen = []
    for samples in batches:
        engine.backward(engine(torch.tensor([[float(sample) / 100] for sample in samples])).square().mean())
        engine.step()
        seen += samples
    return seen


def of_all_ranks(seen):
    dist.all_gather_object(everyone := [None] * dist.get_world_size(), seen)
    return sorted(sample for each in everyone for sample in each)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def shard(length):
    return Stream(range(dist.get_rank(), length, dist.get_world_size()))


class Noisy(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return index + random.SystemRandom().random() / 2


@pytest.mark.parametrize(
    ("kind", "other"), [(list, range(100, 124)), (list, range(100, 148)), (Stream, range(100, 148))], ids=repr
)
@pooled
def test_an_epoch_of_other_data_is_whole(tmp_path, kind, other):
    engine, loader = begin(kind(range(48)))
    fit(engine, islice(loader, 4)), engine.save_checkpoint(tmp_path)
    assert of_all_ranks(fit(*begin(kind(other), tmp_path))) == list(other)


@pytest.mark.parametrize("data", [Noisy(), Stream(range(48))], ids=["augmented", "stream"])
@pooled
def test_the_same_data_goes_on(tmp_path, data):
    engine, loader = begin(data)
    seen = fit(engine, islice(loader, 4))
    engine.save_checkpoint(tmp_path)
    assert of_all_ranks([int(sample) for sample in seen + fit(*begin(data, tmp_path))]) == list(range(48))


@pooled
def test_ranks_with_data_of_their_own_all_go_on(tmp_path):
    data = [number + dist.get_rank() for number in range(48)]
    engine, loader = begin(data)
    fit(engine, islice(loader, 4)), engine.save_checkpoint(tmp_path)
    assert len(fit(*begin(data, tmp_path))) == 8


@pytest.mark.parametrize("done", [1, 4, 5])
@pooled
def test_a_script_that_skips_text_batches_is_stopped(tmp_path, done):
    texts = [str(number) for number in range(48)]
    engine, loader = begin(texts)
    fit(engine, islice(loader, done)), engine.save_checkpoint(tmp_path)
    engine, loader = begin(texts, tmp_path)
    with pytest.raises(UsageError, match="skips batches after load_checkpoint"):
        fit(engine, islice(loader, done, None))


def late_in_an_epoch(folder):
    data = torch.arange(48.0)[:, None]
    engine, loader = begin(data)
    fit(engine, islice(loader, 4)), engine.save_checkpoint(folder)
    return begin(data, folder)


@pooled
def test_a_script_that_touches_the_last_batches_and_skips_them_is_stopped(tmp_path):
    engine, loader = late_in_an_epoch(tmp_path)
    with pytest.raises(UsageError, match="skips batches after load_checkpoint"):
        fit(engine, islice(map(torch.stack, loader), 4, None))


@pooled
def test_a_script_may_evaluate_on_the_last_batches(tmp_path):
    engine, loader = late_in_an_epoch(tmp_path)
    assert sum(len(engine(torch.stack(rows)).detach()) for rows in loader) == 8


@pytest.mark.parametrize("length", [48, 43, 5])
@pooled(ranks=3)
def test_a_stream_that_shards_itself_is_seen_whole(length):
    engine, loader = begin(shard(length))
    if dist.get_rank() == 0:
        next(iter(loader))
    for _ in range(2):
        seen = of_all_ranks(fit(engine, loader))
        assert set(seen) == set(range(length)) and len(seen) == length + -length % 3


@pytest.mark.parametrize("done", [1, 2, 4])
@pooled
def test_a_stream_that_shards_itself_resumes(tmp_path, done):
    engine, loader = begin(shard(48))
    seen = fit(engine, islice(loader, done))
    engine.save_checkpoint(tmp_path)
    assert of_all_ranks(seen + fit(*begin(shard(48), tmp_path))) == list(range(48))


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 4])
@pooled
def test_a_stream_of_the_datasets_package_that_is_split_by_node(shards):
    import datasets.distributed

    stream = datasets.Dataset.from_dict({"number": range(40)}).to_iterable_dataset(shards).shuffle(seed=1)
    engine, loader = begin(datasets.distributed.split_dataset_by_node(stream, dist.get_rank(), 2))
    for _ in range(2):
        assert of_all_ranks(fit(engine, ([row["number"] for row in rows] for rows in loader))) == list(range(40))


@pooled
def test_a_short_shard_starts_again_until_the_longest_has_ended():
    seen = Counter(of_all_ranks(fit(*begin(Stream(range(100, 110) if dist.get_rank() else range(20))))))
    assert seen == Counter([*range(20), *range(100, 110), *range(100, 110)])


class Augmented(Stream):
    def __iter__(self):
        return (sample + random.random() / 2 for sample in self.samples)


@pooled
def test_one_stream_that_each_rank_augments_differently_is_refused():
    random.seed(dist.get_rank())
    with pytest.raises(UsageError, match="only by the random numbers"):
        fit(*begin(Augmented(range(48))))


@pytest.mark.parametrize("kind", [list, iter], ids=["readable again", "readable once"])
@pooled
def test_a_sharded_stream_that_each_rank_augments_differently_is_seen_whole(kind):
    random.seed(dist.get_rank())
    seen = fit(*begin(Augmented(kind(shard(48)))))
    assert of_all_ranks([int(sample) for sample in seen]) == list(range(48))


# Each loop yields the batches of one backward pass, out of two epochs.


def one_by_one(loader):
    return ([batch] for _ in range(2) for batch in loader)


def in_pairs(loader):
    for _ in range(2):
        batches = iter(loader)
        while pair := list(islice(batches, 2)):
            yield pair


def by_windows(loader):
    for _ in range(2):
        batches = iter(loader)
        while window := list(islice(batches, 4)):
            yield from ([batch] for batch in window)


def ahead(batches, count):
    queue = deque(islice(batches, count))
    while queue:
        queue.extend(islice(batches, 1))
        yield [queue.popleft()]


LOOPS = {
    "one by one": one_by_one,
    "in pairs": in_pairs,
    "by windows": by_windows,
    "listed first": lambda loader: ([batch] for _ in range(2) for batch in list(loader)),
    "one ahead": lambda loader: (each for _ in range(2) for each in ahead(iter(loader), 1)),
    "three ahead": lambda loader: (each for _ in range(2) for each in ahead(iter(loader), 3)),
    "two ahead for ever": lambda loader: islice(ahead(RepeatingLoader(loader), 2), 20),
}


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_save_at_any_point_is_at_the_first_batch_that_was_not_trained_on(loop, passes):
    step_state, trained = StepState(1), 0
    loader = DistributedLoader(range(10), batch_size=1, rank=0, world_size=1, step_state=step_state)

    def saved():
        state = loader.state_for_checkpoint()
        return 10 * state["epoch"] + state["position"]

    for batches in LOOPS[loop](loader):
        assert saved() == trained or (not trained and loop != "one by one")
        for _ in range(passes):
            step_state.end_backward()
        step_state.end_step(updated=False)
        trained += len(batches)
        # After one step, two batches in a pass look like one that was drawn ahead.
        assert saved() == trained - ((loop, trained) == ("in pairs", 2))


def with_looks(loader, look):
    for samples in islice(loader, 20):
        yield samples
        look()


@pytest.mark.parametrize("look", ["one batch", "all batches", "a kept iterator"])
@pooled
def test_another_iterator_leaves_the_training_loop_in_its_place(tmp_path, look):
    want = fit(*begin(range(48)))
    engine, loader = begin(range(48))
    kept = RepeatingLoader(loader)

    def look_and_save():
        {"one batch": lambda: next(iter(loader)), "all batches": lambda: list(loader)}.get(look, kept.__next__)()
        if engine.global_steps == 2:
            engine.save_checkpoint(tmp_path)

    assert fit(engine, with_looks(loader, look_and_save)) == want
    assert fit(*begin(range(48), tmp_path)) == want[8:]


@pooled
def test_an_evaluation_after_the_load_leaves_the_rest_of_the_epoch_to_train_on(tmp_path):
    engine, loader = begin(range(48))
    seen = fit(engine, islice(loader, 2))
    engine.save_checkpoint(tmp_path)
    engine, loader = begin(range(48), tmp_path)
    with torch.no_grad():
        for samples in loader:
            engine(torch.tensor(samples).float()[:, None])
    assert of_all_ranks(seen + fit(engine, loader)) == list(range(48))


@pytest.mark.parametrize("is_sharded", [False, True])
@pooled
def test_a_thread_may_prefetch_a_streams_batches(is_sharded):
    engine, loader = begin(shard(48) if is_sharded else Stream(range(48)))
    batches = iter(loader)
    with ThreadPoolExecutor(1) as thread:
        draws = [thread.submit(next, batches, None) for _ in range(7)]
        seen = fit(engine, filter(None, (draw.result() for draw in draws)))
    assert of_all_ranks(seen) == list(range(48))
