"""The plan beside the allocator's own record of real runs.

The runs are on torch's fake process group, where the engine takes the path that it takes on NCCL, and disk offload
stands in for all offload, since it alone leaves a CPU's memory.
"""

import runpy
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from support.ranks import run_ranks

simulation = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "simulate.py"))
WIDTH, BLOCK = 256, 2 * 256 * 512


class Block(nn.Sequential):
    def __init__(self, recomputes):
        super().__init__(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
        self.recomputes = recomputes

    def forward(self, x):
        run = super().forward
        return x + (torch.utils.checkpoint.checkpoint(run, x, use_reentrant=False) if self.recomputes else run(x))


def job(stage, *, tokens=4, recomputes=False, frozen=0, bf16=False, accumulation=1, optimizer=None, **zero):
    def build():
        model = nn.Sequential(*(Block(recomputes) for _ in range(16)))
        model[16 - frozen :].requires_grad_(False)
        return model

    def loss_of(model):
        return model(torch.ones(tokens, WIDTH, dtype=torch.bfloat16 if bf16 else None)).float().square().mean()

    if stage == 3:
        limits = {"stage3_prefetch_bucket_size": BLOCK, "stage3_max_reuse_distance": 0}
        zero = limits | {"stage3_param_persistence_threshold": 1000} | zero
    config = {
        "bf16": {"enabled": bf16},
        "gradient_accumulation_steps": accumulation,
        "optimizer": optimizer or {"type": "AdamW", "params": {"lr": 1e-4}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": BLOCK, **zero},
    }
    return build, config, loss_of


def with_large_vocabulary(stage, optimizer, **zero):
    shape = {"num_hidden_layers": 4, "hidden_size": 128, "intermediate_size": 344, "num_attention_heads": 4}
    return (
        lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, vocab_size=8000, use_cache=False)),
        {"bf16": {"enabled": True}, "optimizer": {"type": optimizer}, "zero_optimization": {"stage": stage, **zero}},
        lambda model: simulation["language_loss"](model, 16),
    )


NVME = {"device": "nvme", "nvme_path": "offloaded"}
JOBS = {
    "stage 0": (4, job(0)),
    "stage 1, accumulating": (4, job(1, bf16=True, accumulation=3)),
    "stage 2, SGD": (4, job(2, optimizer={"type": "SGD", "params": {"lr": 1e-4, "momentum": 0.9}})),
    "stage 3, one rank": (1, job(3, bf16=True)),
    "stage 3, many tokens": (8, job(3, tokens=256)),
    "stage 3, recomputing": (8, job(3, tokens=256, recomputes=True, accumulation=2)),
    "stage 3, all kept": (8, job(3, bf16=True, accumulation=2, stage3_max_reuse_distance=10**9)),
    "stage 3, mostly frozen": (4, job(3, bf16=True, frozen=12)),
    "stage 3, hpZ": (8, job(3, bf16=True, zero_hpz_partition_size=2)),
    "stage 3, MiCS": (8, job(3, mics_shard_size=4)),
    "half the optimizer offloaded": (4, job(3, bf16=True, offload_optimizer=NVME | {"ratio": 0.5})),
    "large vocabulary, Lion": (2, with_large_vocabulary(2, "Lion")),
    "large vocabulary, Lamb": (8, with_large_vocabulary(3, "Lamb", stage3_max_reuse_distance=0)),
    "large vocabulary, Muon": (8, with_large_vocabulary(2, "Muon")),
    "large vocabulary, qgZ": (8, with_large_vocabulary(3, "AdamW", zero_quantized_gradients=True)),
}
QUICK = ("stage 2, SGD", "stage 3, many tokens", "stage 3, all kept", "half the optimizer offloaded")


def state_of(plan):
    return plan.weights + plan.gradients + plan.optimizer


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in JOBS])
def test_state_is_within_5_percent_and_the_peak_within_15(name, tmp_path, monkeypatch):
    ranks, (build, config, loss_of) = JOBS[name]
    monkeypatch.chdir(tmp_path)

    def run():
        simulation["pretend_to_be_one_of"](ranks)
        return simulation["measured"](build, config, loss_of)

    [(state, peak, sent)] = run_ranks(run, 1)
    plan = simulation["planned"](build, config, loss_of)(ranks)
    if name != "stage 1, accumulating":  # There the gradients are largest before the last micro-batch.
        assert state_of(plan) == pytest.approx(state, rel=0.05)
    assert plan.peak == pytest.approx(peak, rel=0.15)
    assert plan.sent == pytest.approx(sent, rel=0.1, abs=1)


def test_real_ranks_hold_the_planned_state_in_memory_and_on_disk(tmp_path):
    build, config, loss_of = job(3, bf16=True, offload_optimizer=NVME | {"ratio": 0.5, "nvme_path": str(tmp_path)})

    def run():
        claimed = []

        def noting_disk(engine):
            claimed.append(sum(disk._end for disk in engine._sharded.storage.disks))
            return loss_of(engine)

        return simulation["measured"](build, config, noting_disk)[0], claimed[-1]

    plan = simulation["planned"](build, config, loss_of)(2)
    for state, disk in run_ranks(run):
        assert (state_of(plan), plan.disk) == pytest.approx((state, disk), rel=0.05)


@pytest.mark.slow
def test_a_llama():
    def build():
        return simulation["llama"]("7B", narrower=32)

    def loss_of(model):
        return simulation["language_loss"](model, 64)

    def run():
        simulation["pretend_to_be_one_of"](8)
        return simulation["measured"](build, config, loss_of)

    config = simulation["stage_3"](narrower=32)
    [(state, peak, _)] = run_ranks(run, 1)
    plan = simulation["planned"](build, config, loss_of)(8)
    assert state_of(plan) == pytest.approx(state, rel=0.05)
    assert plan.peak == pytest.approx(peak, rel=0.15)
