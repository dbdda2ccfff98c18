"""Memory and traffic against the formulas of the ZeRO paper, for P parameters on N ranks."""

import gc

import pytest
import torch

from support.pool import pooled
from support.ranks import run_ranks
from support.training import Stack, adamw, config, squared, start, train
from truezero.core.runtime import runtime
from truezero.semantics.proxy import Proxy

RANKS = 4
NOTHING_KEPT = {"stage3_max_live_parameters": 0}


def build():
    return Stack(width=256, depth=4)


def count(model):
    return sum(param.numel() for param in model.parameters())


def bytes_in_tensors():
    """Every live storage once. Those of single parameters lie inside those of their flats."""
    gc.collect()
    with torch._C.DisableTorchFunctionSubclass():
        tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
        storages = [each.untyped_storage() for each in tensors if type(each) is not Proxy]
    # A hidden parameter's one element may refuse to tell its address.
    total, end = sum(each.nbytes() for each in set(storages) if each.nbytes() <= 4), 0
    storages = [each for each in storages if each.nbytes() > 4]
    for first, last in sorted((each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages):
        total, end = total + max(0, last - max(first, end)), max(end, last)
    return total


@pytest.mark.parametrize(("stage", "bytes_per_parameter"), [(0, 2 + 16), (1, 2 + 16 / RANKS), (3, 16 / RANKS)])
def test_bytes_held_between_backward_and_step(stage, bytes_per_parameter):
    def run():
        model = build()
        engine = start(model, config(stage, precision="bf16", **NOTHING_KEPT), adamw)
        train(engine, range(1))
        engine.backward(squared(engine, 0, 1))
        return bytes_in_tensors() / count(model)

    assert run_ranks(run, RANKS) == pytest.approx([bytes_per_parameter] * RANKS, rel=0.01)


@pytest.mark.parametrize(
    ("stage", "accumulation", "elements"), [(1, 1, 2), (1, 3, 2), (2, 1, 2), (2, 3, 4), (3, 1, 3), (3, 2, 6)]
)
@pooled(ranks=RANKS)
def test_elements_moved_in_a_step(stage, accumulation, elements):
    model = build()
    engine = start(model, config(stage, accumulation), adamw)
    train(engine, range(accumulation))
    before = runtime.world.watchdog.sent_bytes
    train(engine, range(accumulation))
    moved = (runtime.world.watchdog.sent_bytes - before) / 4 / count(model) * RANKS / (RANKS - 1)
    assert moved == pytest.approx(elements, rel=0.02)


def test_what_the_limits_allow_stays_gathered_and_no_more():
    def run():
        results = []
        for blocks_allowed in (0, 2, 100):
            model = Stack(width=64, depth=8)
            block = count(model.blocks[0]) + 256
            limits = {"stage3_max_live_parameters": blocks_allowed * block, "stage3_max_reuse_distance": 10**9}
            engine = start(model, config(3, stage3_prefetch_bucket_size=block, **limits), adamw)
            flats, most = engine._sharded.flats, [0]

            def note(*_, flats=flats, most=most):
                most[0] = max(most[0], sum(flat.buffer is not None and not flat.is_unsharded for flat in flats))

            for each in model.blocks:
                each[0].register_forward_hook(note)
                each[0].weight.register_hook(note)
            train(engine, range(2))
            before = runtime.world.watchdog.sent_bytes
            train(engine, range(1))
            results.append((most[0], (runtime.world.watchdog.sent_bytes - before) / 2 / count(model)))
        return results

    (none, all_twice), (some, fewer), (_, all_once) = run_ranks(run)[0]
    assert none == 0
    assert 1 <= some <= 2
    assert all_twice == pytest.approx(3, rel=0.06)
    assert all_once == pytest.approx(2, rel=0.06)
    assert all_once < fewer < all_twice
