import random

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import truezero
from scripts.optimizers import Lookahead
from support.checkpoints import (
    DEEPSPEED_FIXTURES,
    FIXTURES,
    Tiny,
    assert_same,
    batch,
    own_batch,
    shared_batch,
    tiny_engine,
    two_groups,
    whole_state,
)
from support.pool import pooled
from support.ranks import run_ranks
from support.training import Stack, close, config, masters, seeded, squared, start, train
from truezero.checkpoint import reader
from truezero.checkpoint.formats import open_checkpoint

SCHEDULE = {"scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 3, "total_num_steps": 9}}}


def nvme(folder):
    return dict.fromkeys(("offload_optimizer", "offload_param"), {"device": "nvme", "nvme_path": str(folder)})  # noqa: RUF024


def resumes_exactly(folder, build, saved_after=2, loss_of=own_batch):
    """`build(seed)` makes an engine. The one that loads has other weights, and has trained, so its caches are full."""
    engine = build(0)
    torch.manual_seed(dist.get_rank())
    train(engine, range(saved_after), loss_of)
    engine.save_checkpoint(folder)
    later = range(saved_after, saved_after + 3)
    expected = train(engine, later, loss_of)
    other = build(1)
    train(other, range(1), loss_of)
    loss_of(other, 0, 0)
    other.load_checkpoint(folder)
    assert train(other, later, loss_of) == expected
    assert_same(masters(other.module), masters(engine.module))
    assert_same(dict(other.module.named_buffers()), dict(engine.module.named_buffers()))
    for counter in ("global_steps", "micro_steps", "global_samples", "skipped_steps"):
        assert getattr(other, counter) == getattr(engine, counter)
    assert other.get_lr() == engine.get_lr()
    return engine, other


@pytest.mark.parametrize(("stage", "precision"), [(0, None), (1, "bf16"), (2, None), (3, "bf16")])
@pooled
def test_each_stage_resumes_bit_for_bit_with_dropout(tmp_path, stage, precision):
    settings = config(stage, clip=0.5, precision=precision) | SCHEDULE
    resumes_exactly(tmp_path, lambda seed: tiny_engine(settings, seed, dropout=0.3))


@pytest.mark.parametrize("zero", [{"zero_hpz_partition_size": 2}, {"mics_shard_size": 2}], ids=["hpZ", "MiCS"])
@pooled(ranks=4, per_node=2)
def test_hpz_and_mics_resume_bit_for_bit(tmp_path, zero):
    resumes_exactly(tmp_path, lambda seed: tiny_engine(config(3, **zero), seed, dropout=0.3))


def test_offloaded_and_background_saves_resume_bit_for_bit(tmp_path):
    def main():
        settings = config(3, **nvme(tmp_path / "offload")) | {"checkpoint": {"async_save": True}}
        resumes_exactly(tmp_path, lambda seed: tiny_engine(settings, seed))

    run_ranks(main)


@pytest.mark.parametrize("stage", [0, 1, 3])
@pooled
def test_a_save_in_mid_accumulation_keeps_the_gradients(tmp_path, stage):
    resumes_exactly(tmp_path, lambda seed: tiny_engine(config(stage, 3), seed, torch.optim.SGD), 4)


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adagrad])
@pooled
def test_a_save_before_the_first_step_resumes(tmp_path, optimizer):
    resumes_exactly(tmp_path, lambda seed: tiny_engine(config(2) | SCHEDULE, seed, optimizer), 0)


@pooled
def test_the_loss_scale_and_skipped_steps_resume(tmp_path):
    fp16 = {"enabled": True, "initial_scale_power": 17, "loss_scale_window": 2, "hysteresis": 1}
    engine, other = resumes_exactly(tmp_path, lambda seed: tiny_engine(config(2) | {"fp16": fp16}, seed), 6)
    assert 0 < other.skipped_steps < 9 and other.loss_scale() == engine.loss_scale() != 2**17


def test_a_torch_schedule_and_each_ranks_own_buffers_resume(tmp_path):
    def build(seed):
        model = seeded(lambda: nn.Sequential(nn.Linear(11, 5), nn.BatchNorm1d(5), nn.Linear(5, 2)), seed)
        optimizer = torch.optim.NAdam(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
        return truezero.initialize(model=model, optimizer=optimizer, lr_scheduler=schedule, config=config(1))[0]

    def main():
        return resumes_exactly(tmp_path, build, loss_of=squared)[1].module[1].running_mean.tolist()

    first, second = run_ranks(main)
    assert first != second


@pooled
def test_a_weight_that_was_thawed_keeps_its_master_bits(tmp_path):
    def build(seed):
        model = seeded(Stack, seed)
        model.blocks[0].requires_grad_(False)
        engine = start(model, config(3, precision="bf16"), lambda m: torch.optim.AdamW(m.parameters()))
        model.blocks[0].requires_grad_(seed == 0)
        return engine

    engine, other = build(0), build(1)
    train(engine, range(2))
    engine.save_checkpoint(tmp_path)
    other.load_checkpoint(tmp_path)
    assert_same(masters(other.module), masters(engine.module))


def test_random_state_client_state_and_the_loaders_position_come_back_on_each_rank(tmp_path):
    def draws(engine):
        return random.random(), np.random.rand(), torch.rand(1).item(), next(iter(engine.training_dataloader)).tolist()

    def main():
        rank = dist.get_rank()
        engine, other = (tiny_engine(config(1), training_data=torch.arange(40)) for _ in range(2))
        random.seed(rank), np.random.seed(rank), torch.manual_seed(rank)
        batches = iter(engine.training_dataloader)
        next(batches), next(batches)
        assert engine.save_checkpoint(str(tmp_path), client_state={"rank": rank, "best": torch.tensor(0.5)}) is True
        expected = random.random(), np.random.rand(), torch.rand(1).item(), next(batches).tolist()
        assert other.load_checkpoint(tmp_path) == (str(tmp_path / "global_step0"), {"rank": rank, "best": 0.5})
        assert draws(other) == expected

    run_ranks(main)
    assert (tmp_path / "latest").read_text() == "global_step0"


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adafactor])
def test_a_run_moves_between_rank_counts_stages_and_offload_and_equals_one_process(tmp_path, optimizer):
    """Each leg ends in mid-accumulation."""
    legs = [
        (3, config(3, 2)),
        (2, config(0, 2)),
        (1, config(3, 2, **nvme(tmp_path))),
        (2, config(2, 2)),
    ]
    bounds = [0, 3, 5, 7, 10]

    def leg(index):
        engine = tiny_engine(legs[index][1], seed=index, optimizer=optimizer)
        assert (engine.load_checkpoint(tmp_path / "saved")[0] is None) == (index == 0)
        train(engine, range(bounds[index], bounds[index + 1]), shared_batch)
        engine.save_checkpoint(tmp_path / "saved")
        return masters(engine.module)

    for index, (ranks, _) in enumerate(legs):
        got = run_ranks(lambda index=index: leg(index), ranks)[0]
    plain = seeded(Tiny)
    plain_optimizer = optimizer(two_groups(plain))
    for step in range(10):
        (plain(torch.cat([batch(step, index) for index in range(6)])) / 2).backward()
        if step % 2:
            plain_optimizer.step()
            plain_optimizer.zero_grad()
    close(got, {name: param.detach() for name, param in plain.named_parameters()})


@pooled
def test_masters_and_moments_carry_over_between_precisions(tmp_path):
    engine = tiny_engine(config(2, precision="bf16"))
    train(engine, range(2), own_batch)
    expected = whole_state(engine)
    for precision in ("fp16", None):
        engine.save_checkpoint(tmp_path)
        engine = tiny_engine(config(3, precision=precision), seed=1)
        engine.load_checkpoint(tmp_path)
        assert_same(whole_state(engine), expected)


def test_replicas_share_the_writing_and_each_rank_reads_only_its_share(tmp_path):
    def main():
        def build(stage):
            return start(
                seeded(lambda: Stack(1200, 1), stage), config(stage), lambda m: torch.optim.Adam(m.parameters())
            )

        engine, other = build(0), build(3)
        train(engine, range(1))
        engine.save_checkpoint(tmp_path)
        blocks, read_block = set(), reader.NativeCheckpoint._read_block
        reader.NativeCheckpoint._read_block = lambda *args: (blocks.add(args[2]), read_block(*args))
        other.load_checkpoint(tmp_path)
        assert_same(masters(other.module), masters(engine.module))
        return sum(block.size for block in blocks)

    read = run_ranks(main)
    sizes = [path.stat().st_size for path in tmp_path.glob("*/rank*")]
    state_bytes = 12 * sum(param.numel() for param in Stack(1200, 1).parameters())
    assert all(0.49 * state_bytes < size < 0.51 * state_bytes for size in sizes)
    # Each of the six large tensors may cost one block beyond the rank's range; the run's record is small.
    assert max(read) < 0.5 * state_bytes + 6 * 2**20 + 100_000


@pytest.mark.parametrize(
    ("stage", "fixture"), list(enumerate(DEEPSPEED_FIXTURES)), ids=[path.name for path in DEEPSPEED_FIXTURES]
)
@pooled
def test_deepspeeds_checkpoints_load_exactly_and_train_on_like_one_process(stage, fixture):
    engine = tiny_engine(config(stage % 4), seed=1)
    assert engine.load_checkpoint(fixture) == (str(fixture / "global_step3"), {})
    expected = safetensors.torch.load_file(fixture / "expected.safetensors")
    assert_same(whole_state(engine) | {"weight/head.weight": expected["weight/embed.weight"]}, expected)
    assert engine.global_steps == 3

    plain = Tiny()
    plain.load_state_dict({name: expected[f"weight/{name}"] for name in plain.state_dict()})
    optimizer = torch.optim.AdamW(two_groups(plain))
    for name, param in plain.named_parameters():
        if param.requires_grad:
            moments = {moment: expected[f"{moment}/{name}"] for moment in ("exp_avg", "exp_avg_sq")}
            optimizer.state[param] = {"step": torch.tensor(3.0), **moments}
    plain(torch.cat([batch(3, index) for index in range(6)])).backward()
    optimizer.step()
    train(engine, [3], shared_batch)
    close(masters(engine.module), {name: param.detach() for name, param in plain.named_parameters()})


@pooled(ranks=1)
def test_deepspeeds_loss_scale_and_schedule_carry_on():
    warmup = {"warmup_max_lr": 0.01, "warmup_num_steps": 10, "warmup_type": "linear"}
    settings = config(3) | {"fp16": {"enabled": True}, "scheduler": {"type": "WarmupLR", "params": warmup}}
    engine = tiny_engine(settings)
    engine.load_checkpoint(FIXTURES / "deepspeed" / "zero2_fp16_round_robin_2ranks")
    assert engine.loss_scale() == 256 and engine.get_lr() == pytest.approx([0.002, 0.002])
    train(engine, [3], own_batch)
    assert engine.get_lr() == pytest.approx([0.003, 0.003])


def test_the_checkpoint_of_format_1_still_opens():
    fixture = FIXTURES / "format1"

    def main():
        engine = tiny_engine(config(2, 2) | SCHEDULE, seed=1)
        _, client_state = engine.load_checkpoint(fixture)
        assert (client_state["epoch"], client_state["best"], client_state["betas"]) == (4, 0.5, (0.9, 0.999))
        assert_same(whole_state(engine), safetensors.torch.load_file(fixture / "expected.safetensors"))
        assert (engine.global_steps, engine.micro_steps, engine.lr_scheduler.last_batch_iteration) == (3, 7, 2)
        assert truezero.utils.safe_get_full_grad(engine.module.gain) is not None

    run_ranks(main)
    with open_checkpoint(fixture) as checkpoint:
        assert checkpoint.ties == {"head.weight": "embed.weight"}


def test_format_2_opens_with_its_wrapped_optimizer_and_its_pending_step():
    def main():
        engine = tiny_engine(config(3), seed=1, optimizer=Lookahead)
        engine.load_checkpoint(FIXTURES / "format2")
        engine.step()
        want = safetensors.torch.load_file(FIXTURES / "format2" / "expected.safetensors")
        torch.testing.assert_close(masters(engine.module), want)

    run_ranks(main, 3)
