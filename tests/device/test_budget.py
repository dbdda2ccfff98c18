"""The memory budget: the same numbers, less work, and never more memory than there is."""

import contextlib
import functools
import gc
import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import simulator
import truezero
from device import internals
from device.cases import DISK, HOST, case, device, plain_on_device, variants
from support.training import (
    adamw,
    close,
    config,
    masters,
    parity,
    same_weights,
    seeded,
    sgd,
    start,
    train,
    train_plain,
)
from truezero import torch_private
from truezero.config import load_settings
from truezero.features.memory.caches import CacheManager
from truezero.features.memory.preview import Preview

EVERYTHING = {"weights": 1, "gradients": 1, "activations": 1, "state": 1, "overlap": 1}
HALF = dict.fromkeys(EVERYTHING, 0.5)


class Block(nn.Module):
    def __init__(self, width, inside, norm):
        super().__init__()
        self.inside, self.runs = inside, 0
        self.norm = nn.BatchNorm1d(width) if norm else nn.Identity()
        self.up, self.down = nn.Linear(width, 4 * width + 1), nn.Linear(4 * width + 1, width)

    def compute(self, x):
        self.runs += 1
        return x + self.down(self.up(self.norm(x)).tanh().square())

    def forward(self, x):
        return checkpoint(self.compute, x, use_reentrant=False) if self.inside else self.compute(x)


class Checkpointed(nn.Module):
    """transformers has put the checkpoint both around a block's call and `inside` it."""

    def __init__(self, width=11, depth=4, inside=True, norm=False):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, inside, norm) for _ in range(depth))
        self.head = nn.Linear(width, 3)

    def forward(self, x, skip=None):
        for index, block in enumerate(self.blocks):
            if index != skip:
                x = block(x) if block.inside else checkpoint(block, x, use_reentrant=False)
        return self.head(x)


def budgeted(settings, amount="1GB"):
    return settings | {"truezero": {"memory_budget": amount}}


def loss_on(rows_of):
    def loss_of(model, rank, step, **kwargs):
        first = next(model.parameters())
        rows = torch.randn(rows_of(rank, step), first.shape[-1], generator=torch.manual_seed(1000 * step + rank))
        return (model(rows.to(first.device, first.dtype), **kwargs).float() - 1).square().mean()

    return loss_of


def one_rank_grows(rank, step):
    """In the middle of the fifth update, when there are three micro-batches to each."""
    return 16 if rank == 1 and step == 13 else 4


SETTINGS = {
    "3": config(3, accumulation=3, clip=0.5, reduce_bucket_size=1),
    "2": config(2, accumulation=3, clip=0.5, reduce_bucket_size=1),
    "3-offloaded": config(3, accumulation=3, offload_optimizer=HOST, offload_param=HOST),
}
MORE_SETTINGS = {
    "1-offloaded": config(1, accumulation=3, offload_optimizer=HOST),
    "3-disk": config(3, accumulation=3, offload_optimizer=DISK, offload_param=DISK),
    "3-hpZ": config(3, accumulation=3, zero_hpz_partition_size=2),
    "3-cached": config(3, accumulation=3, stage3_max_reuse_distance=2000, stage3_param_persistence_threshold=50),
    "0": config(0, accumulation=3),
}


@variants("settings", SETTINGS, MORE_SETTINGS)
@variants("shares", {"half": HALF}, {"everything": EVERYTHING})
@variants("optimizer", {"adamw": adamw}, {"sgd": sgd})
@case
def test_the_numbers_are_those_of_one_process(settings, shares, optimizer):
    with internals.spending(**shares):
        parity(Checkpointed, budgeted(settings), loss_on(one_rank_grows), optimizer, steps=6)


@variants("inside", {"around": False}, {"inside": True})
@case(ranks=3)
def test_ranks_on_different_paths(inside):
    def skipping(model, rank, step):
        return loss_on(one_rank_grows)(model, rank, step, skip=(rank + step // 6) % 5)

    with internals.spending(**HALF):
        build = functools.partial(Checkpointed, inside=inside)
        parity(build, budgeted(SETTINGS["3"]), skipping, steps=6)


@variants("stage", {"2": 2}, {"3": 3})
@case
def test_a_script_reads_and_clears_gradients_between_micro_batches(stage):
    model, plain = seeded(Checkpointed), plain_on_device(Checkpointed)
    loss_of, optimizer = loss_on(lambda rank, step: 4), sgd(plain)
    with internals.spending(**HALF):
        engine = start(model, budgeted(SETTINGS[str(stage)] | {"gradient_clipping": 0}))
        for step in range(15):
            train(engine, [step], loss_of)
            train_plain(plain, optimizer, [step], loss_of, accumulation=3)
            if step == 9:
                close([param.grad.clone() for param in model.parameters()], [p.grad for p in plain.parameters()])
            if step == 13:
                engine.zero_grad(), optimizer.zero_grad()
    same_weights(model, plain)


@variants("stage", {"2": 2}, {"3": 3})
@case
def test_clipping_by_hand_between_micro_batches_when_one_rank_has_skipped_a_block(stage):
    def loss_of(model, rank, step):
        return loss_on(lambda rank, step: 4)(model, rank, step, skip=2 if (rank, step) == (0, 9) else None)

    model, plain = seeded(Checkpointed), plain_on_device(Checkpointed)
    optimizer = sgd(plain)
    with internals.spending(**EVERYTHING):
        engine = start(model, budgeted(config(stage, accumulation=3)))
        for step in range(12):
            train(engine, [step], loss_of)
            train_plain(plain, optimizer, [step], loss_of, accumulation=3)
            if step == 9:
                close(*(nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, plain)))
    same_weights(model, plain)


def recomputations(engine, step, rows=4):
    runs = sum(block.runs for block in engine.module.blocks)
    train(engine, [step], loss_on(lambda rank, step: rows))
    return sum(block.runs for block in engine.module.blocks) - runs - len(engine.module.blocks)


@variants("inside", {"inside": True, "around": False})
@case
def test_blocks_are_not_recomputed_from_the_third_step(inside):
    with internals.spending(activations=1):
        engine = start(seeded(functools.partial(Checkpointed, inside=inside)), budgeted(config(3)))
        assert [recomputations(engine, step) for step in range(4)] == [4, 4, 0, 0]


@case
def test_blocks_that_change_buffers_are_still_recomputed():
    with internals.spending(activations=1):
        engine = start(seeded(functools.partial(Checkpointed, norm=True)), budgeted(config(3)))
        assert [recomputations(engine, step) for step in range(4)] == [4] * 4


@case
def test_batch_norm_that_leaves_eval_is_recomputed_from_then_on():
    with internals.spending(activations=1):
        engine = start(seeded(functools.partial(Checkpointed, norm=True)).eval(), budgeted(config(3)))
        assert [recomputations(engine, step) for step in range(3)] == [4, 4, 0]
        engine.train()
        assert [recomputations(engine, step) for step in range(3)] == [4] * 3


@case
def test_blocks_that_change_buffers_through_data_are_still_recomputed():
    def count(module, args):
        module.calls.data.add_(1)

    model = seeded(Checkpointed)
    model.blocks[0].up.calls = nn.Buffer(torch.zeros(()))
    model.blocks[0].up.register_forward_pre_hook(count)
    with internals.spending(activations=1):
        engine = start(model, budgeted(config(3)))
        assert [recomputations(engine, step) for step in range(4)] == [4] * 4


@case
def test_a_block_with_a_collective_is_recomputed_on_all_ranks():
    model = seeded(Checkpointed)
    model.blocks[1].up.register_forward_pre_hook(lambda *_: dist.all_reduce(torch.ones(1, device=device())))
    with internals.spending(activations=1):
        engine = start(model, budgeted(config(3)))
        assert [recomputations(engine, step) for step in range(4)] == [4, 4, 1, 1]
        train(engine, [13], loss_on(one_rank_grows))


def evaluate(engine):
    with torch.no_grad():
        loss_on(lambda rank, step: 4)(engine, 0, 0)


def gather_all(engine):
    with truezero.zero.GatheredParameters(engine.parameters()):
        pass


def other_engine(engine):
    start(seeded(Checkpointed), config(3), optimizer=None).destroy()


def save(engine):
    engine.save_checkpoint(".")


@pytest.mark.usefixtures("only_simulated")
@variants("name", {"evaluation": "evaluate"}, {"save": "save", "gathering": "gather_all", "engine": "other_engine"})
@case
def test_other_work_gets_the_memory_back_and_spending_resumes(name):
    work = globals()[name]

    def in_use():
        gc.collect()
        return torch.accelerator.memory_allocated()

    with internals.spending(**EVERYTHING):
        engine = start(seeded(Checkpointed), budgeted(config(3, offload_optimizer=HOST)), adamw)
        recomputations(engine, 0)
        plain = in_use()
        assert [recomputations(engine, step) for step in (1, 2)] == [4, 0] and in_use() > plain
        with mock.patch.object(CacheManager, "give_back", autospec=True, side_effect=CacheManager.give_back) as freeing:
            work(engine)
        assert freeing.called and [recomputations(engine, step) for step in (3, 4)] == [0, 0]
        del freeing
        work(engine)
        engine.empty_partition_cache()
        assert in_use() <= plain


@pytest.mark.usefixtures("only_simulated")
@variants("stage", {"2": 2}, {"3": 3})
@case
def test_emptying_the_cache_in_every_step_frees_offloaded_state_each_time(stage):
    with internals.spending(**EVERYTHING):
        engine, in_use = start(seeded(Checkpointed), budgeted(config(stage, offload_optimizer=HOST)), adamw), []
        for step in range(6):
            recomputations(engine, step)
            engine.empty_partition_cache()
            gc.collect()
            in_use.append(torch.accelerator.memory_allocated())
    assert max(in_use) <= in_use[0]


@case
def test_work_that_comes_in_every_step_does_not_stop_the_spending():
    with internals.spending(**EVERYTHING):
        engine, counts = start(seeded(Checkpointed), budgeted(config(3))), []
        for step in range(4):
            evaluate(engine)
            counts.append(recomputations(engine, step))
    assert counts == [4, 4, 0, 0]


@case
def test_a_save_between_micro_batches_resumes():
    settings, loss_of = budgeted(SETTINGS["3"]), loss_on(lambda rank, step: 4)
    with internals.spending(**EVERYTHING):
        first = start(seeded(Checkpointed), settings)
        train(first, range(11), loss_of)
        first.save_checkpoint(".")
        train(first, range(11, 15), loss_of)
        want = masters(first.module)
        first.destroy()
        second = start(seeded(Checkpointed, 1), settings)
        second.load_checkpoint(".")
        train(second, range(11, 15), loss_of)
    close(masters(second.module), want)


@contextlib.contextmanager
def capped(nbytes):
    torch.ops.sim.set_memory_limit(nbytes)
    try:
        yield
    finally:
        torch.ops.sim.set_memory_limit(0)


@pytest.mark.usefixtures("only_simulated")
@variants("zero", {"3": {"stage": 3}}, {"2": {"stage": 2}, "offloaded": {"stage": 3, "offload_optimizer": HOST}})
@case
def test_a_batch_that_grows_fourfold_on_one_rank_fits_where_the_plain_config_fits(zero):
    loss_of = loss_on(lambda rank, step: 256 if rank == dist.get_world_size() - 1 and step == 13 else 64)

    def run(settings):
        """The peaks of the step before the large batch, and of the rest, over all ranks."""
        gc.collect(), gc.collect()  # The last model, and then its shards.
        engine, peaks = start(seeded(functools.partial(Checkpointed, 24, 8)), settings, adamw), []
        train(engine, range(9), loss_of)
        for steps in (range(9, 12), range(12, 18)):
            torch.accelerator.reset_peak_memory_stats()
            train(engine, steps, loss_of)
            peaks.append(torch.accelerator.max_memory_allocated())
        peaks = torch.tensor(peaks, device=device())
        dist.all_reduce(peaks, dist.ReduceOp.MAX)
        result = {name: master.cpu() for name, master in masters(engine.module).items()}
        engine.destroy()
        return result, *peaks.tolist()

    settings = config(accumulation=3, reduce_bucket_size=1, **zero)
    want, usual, largest = run(settings)
    with capped(largest), internals.with_a_slow_link():
        got, spent, _ = run(budgeted(settings, "100%"))
    close(got, want)
    # The cap is the plain peak, so whatever was spent had to be given back.
    assert usual < spent <= 0.9 * largest, (usual, spent, largest)


@pytest.mark.usefixtures("only_simulated")
@case
def test_memory_that_the_script_takes_later_is_noticed():
    with internals.spending(activations=1):
        gc.collect()
        engine = start(seeded(Checkpointed), budgeted(config(3), f"{torch.accelerator.memory_allocated() + 10**6}B"))
        assert [recomputations(engine, step) for step in range(3)] == [4, 4, 0]
        hoard = torch.empty(10**6, dtype=torch.uint8, device=device())
        assert recomputations(engine, 3) == 4
        del hoard


@pytest.mark.usefixtures("only_simulated")
@case(ranks=1, delayed=False)
def test_a_larger_batch_is_measured_only_if_the_spare_memory_may_not_cover_it():
    with internals.spending(activations=1):
        gc.collect()
        engine = start(seeded(Checkpointed), budgeted(config(3), f"{torch.accelerator.memory_allocated() + 10**6}B"))
        counts = [recomputations(engine, step, rows) for step, rows in enumerate((32, 32, 36, 200, 200))]
    assert counts[2] <= 1 and counts[3] == 4 and counts[4] <= 1  # Of the 36 rows, what 32 would have kept is kept.


@pytest.mark.usefixtures("only_simulated")
@case
def test_a_gather_that_finds_the_device_full_gets_the_kept_activations():
    def loss_of(model, rank, step):
        loss = loss_on(lambda rank, step: 64)(model, rank, step)
        if step == 3 and isinstance(model, truezero.DeepSpeedEngine):
            with capped(torch.accelerator.memory_allocated() + 1), torch.no_grad():
                model.module.blocks[0].up.weight.sum()
        return loss

    with internals.spending(activations=1):
        parity(Checkpointed, budgeted(config(3)), loss_of, steps=5)


@pytest.mark.usefixtures("only_simulated")
@case(ranks=1, delayed=False)
def test_what_is_held_back_after_a_retry_comes_back():
    with capped(10**10), internals.noting_what_is_spare() as spare:
        engine = start(seeded(Checkpointed), budgeted(config(3), "1GB"))
        for step in range(14):
            if step == 3:
                with pytest.raises(torch.OutOfMemoryError):
                    torch.empty(10**10, device=device())
            recomputations(engine, step)
    assert spare == [spare[0], spare[0] - 2 * 10**7, spare[0]], spare


@variants("beside", {"nothing": None, "vllm": "vllm"})
@case(ranks=1, delayed=False)
def test_segments_are_expandable_while_the_engine_lives(beside):
    while gc.collect():  # Earlier tests' engines.
        pass
    before = torch_private.allocator_settings()
    with mock.patch.dict(sys.modules, {beside: types.ModuleType(beside)} if beside else {}):
        engine = start(seeded(Checkpointed), budgeted(config(3)))
    is_on = "expandable_segments:True" in torch_private.allocator_settings()
    engine.destroy()
    assert is_on == (device().type != "cpu" and not beside) and torch_private.allocator_settings() == before


@case(ranks=1, delayed=False)
def test_a_long_evaluation_keeps_nothing_for_each_call():
    def objects_after(calls):
        for _ in range(calls):
            evaluate(engine)
        gc.collect()
        return len(gc.get_objects())

    engine = start(seeded(Checkpointed), budgeted(config(1)))
    assert -objects_after(2) + objects_after(20) < 20


@case(delayed=False)
def test_a_steady_step_has_no_round_for_the_budget():
    engine = start(seeded(Checkpointed), budgeted(config(3)))
    with internals.noting_rounds() as activities:
        for step in range(5):
            recomputations(engine, step)
    assert activities.count("planning the memory budget") == 2


@pytest.mark.usefixtures("only_simulated")
@case
def test_spare_memory_saves_traffic():
    def bytes_in_a_step(settings):
        engine = start(seeded(Checkpointed), settings)
        train(engine, range(8), loss_on(lambda rank, step: 4))
        before = simulator.counts()["bytes sent"]
        train(engine, range(4), loss_on(lambda rank, step: 4))
        return simulator.counts()["bytes sent"] - before

    plain = bytes_in_a_step(config(3, accumulation=4))
    # One gather and one reduction, for eight and four.
    assert bytes_in_a_step(budgeted(config(3, accumulation=4))) < plain / 5


PLANNED = {
    "MiCS with offload": {"stage": 3, "mics_shard_size": 1, "offload_optimizer": HOST},
    "3": {"stage": 3},
}
MORE_PLANNED = {
    "3-offloaded": {"stage": 3, "offload_optimizer": HOST, "offload_param": HOST},
    "2-offloaded": {"stage": 2, "offload_optimizer": HOST},
    "0-offloaded": {"stage": 0, "offload_optimizer": HOST},
    "qgZ": {"stage": 3, "zero_quantized_gradients": True},
}


@pytest.mark.usefixtures("only_simulated")
@variants("zero", PLANNED, MORE_PLANNED)
@case(delayed=False)
def test_the_plan_foresees_the_uses_that_the_engine_finds(zero):
    settings, build = config(accumulation=2, **zero), functools.partial(Checkpointed, 256, 2)
    with internals.noting_what_is_wanted() as wanted:
        Preview(build(), load_settings(settings), dist.get_world_size(), 4).under_budget(10**9, {False: {}}, 1e9)
        train(start(seeded(build), budgeted(settings), adamw), range(4), loss_on(lambda rank, step: 4))
    planned, found = wanted
    assert any(planned) == (zero["stage"] > 0)  # Replicas hold no offloaded state, and stage 0 has no other use.
    assert tuple(planned) == pytest.approx(tuple(found._replace(activations=0)), rel=0.01)


def messages_of(settings, steps=3):
    with mock.patch("truezero.log.inform") as inform, mock.patch("truezero.log.warn", inform):
        gc.collect()
        engine = start(seeded(Checkpointed), settings)
        inform.reset_mock()
        train(engine, range(steps), loss_on(lambda rank, step: 4))
    return [call.args[0] for call in inform.call_args_list]


@case
def test_the_choice_is_told_once():
    (message,) = messages_of(budgeted(config(3), "10GB"), steps=5)
    assert message.startswith("Memory budget 10.0 GB") and "Spending" in message


@case
def test_a_config_over_the_budget_is_told_by_how_much():
    (message,) = messages_of(budgeted(config(3), "1kB"), steps=5)
    assert "over the memory budget of 1.0 kB" in message


@pytest.mark.usefixtures("only_simulated")
@case
def test_idle_memory_gets_one_hint():
    (message,) = messages_of(config(3), steps=5)
    assert "memory_budget" in message
    assert not messages_of(config(1))
