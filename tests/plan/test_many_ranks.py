"""What the engine does differently in large groups, on a few real ranks that count as many."""

import pytest
import torch
import torch.distributed as dist

import truezero
from support.training import Stack, close, config, masters, on_ranks, parity, seeded, squared
from truezero.core.runtime import runtime
from truezero.distributed import group, quantize


@pytest.mark.parametrize("ranks", [2, 5])
def test_messages_arrive_in_rank_order(ranks, monkeypatch):
    monkeypatch.setattr(group, "DIRECT_RANKS", 1)

    def run():
        for values in (["same"] * ranks, list(range(ranks)), ["long" * 100 * rank for rank in range(ranks)]):
            assert runtime.all_gather_object("testing", values[dist.get_rank()]) == values

    on_ranks(run, ranks)


def test_ranks_on_different_paths_train_a_model_built_in_shards(monkeypatch):
    monkeypatch.setattr(group, "DIRECT_RANKS", 1)

    def run():
        with truezero.zero.Init():
            model = seeded(Stack)
        close(masters(model), dict(seeded(Stack).named_parameters()), 0)
        parity(Stack, config(3), lambda model, rank, step: squared(model, rank, step, path=[0, 2, 1][: rank + 1]))

    on_ranks(run, 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decoding_all_ranks_at_once_equals_decoding_each(dtype):
    payloads = torch.stack([quantize.to_int8(row) for row in torch.randn(3, 5 * quantize.BLOCK)])
    whole = torch.empty(15 * quantize.BLOCK, dtype=dtype)
    quantize.from_int8_into(whole, payloads)
    assert torch.equal(whole, torch.cat([quantize.from_int8(payload) for payload in payloads]).to(dtype))
