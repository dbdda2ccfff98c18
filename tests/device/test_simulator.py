"""The simulator's own models of CUDA: the caching allocators and flash attention."""

import contextlib
import gc

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn

import simulator
from device.cases import case, variants

pytestmark = pytest.mark.usefixtures("only_simulated")
MIB = 1 << 20


def block(mib):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device="sim")


def stat(name):
    return torch.accelerator.memory_stats()[name]


@contextlib.contextmanager
def card_with(free_mib, expandable=False, fragmentation=True):
    """A card with that much room. Yields a function that gives the MiB reserved since."""
    gc.collect()
    before = torch._C._accelerator_getAllocatorSettings()
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")
    simulator.use_card(fragmentation=fragmentation)
    free, total = torch.accelerator.get_memory_info()
    simulator.use_card(total - free + free_mib * MIB, fragmentation)
    start = torch.accelerator.memory_reserved()
    try:
        with torch.Stream("sim"):
            yield lambda: (torch.accelerator.memory_reserved() - start) / MIB
    finally:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        torch._C._accelerator_setAllocatorSettings(before)
        simulator.use_card(enforce=False)


@case(ranks=1)
def test_segments_have_the_sizes_of_cudas():
    with card_with(100) as reserved:
        held = []
        for size, total in [(0.5, 2), (1, 2), (1.5, 22), (18, 22), (11, 34)]:
            held.append(block(size))
            assert reserved() == total


@variants("options", {"plain": {}, "expandable": {"expandable": True}, "ideal": {"fragmentation": False}})
@case(ranks=1)
def test_a_small_block_in_a_large_segment_wastes_it_unless_segments_expand(options):
    with card_with(100, **options), contextlib.nullcontext() if options else pytest.raises(torch.OutOfMemoryError):
        block(60)
        held = [block(2)]
        held.append(block(70))


@variants("expandable", {"plain": False, "expandable": True})
@case(ranks=1)
def test_what_one_stream_has_cached_serves_another_only_after_a_retry(expandable):
    with card_with(100, expandable) as reserved:
        block(60)
        block(60)
        assert (reserved(), stat("num_alloc_retries")) == (60, 0)
        with torch.Stream("sim"):
            block(80)
        assert (reserved(), stat("num_alloc_retries")) == (80, 1)
        torch.accelerator.empty_cache()
        assert reserved() == 0


@case(ranks=1)
def test_a_recorded_block_is_not_reused_until_the_other_stream_has_finished():
    with card_with(100) as reserved:
        used, other = block(20), torch.Stream("sim")
        with other:
            used[:1].zero_()
        used.record_stream(other)
        del used
        held = [block(20)]
        other.synchronize()
        held.append(block(20))
        assert reserved() == 40


@case(ranks=1)
def test_pinned_memory_is_rounded_to_a_power_of_two_and_stays_pinned():
    gc.collect()
    torch.accelerator.synchronize()
    torch.accelerator.empty_host_cache()
    start = simulator.pinned_bytes()["reserved"]
    for size in (MIB + 1, 2 * MIB, MIB):
        torch.empty(size, dtype=torch.uint8, pin_memory=True)
    assert simulator.pinned_bytes()["reserved"] - start == 3 * MIB


@variants("window", {"causal": (-1, 0), "sliding": (2, 0)})
@case(ranks=1)
def test_variable_length_attention_aligns_each_sequence_at_its_end(window):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).half() for shape in ((7, 4, 8), (9, 2, 8), (9, 2, 8))]
    given, plain = [x.to("sim").requires_grad_() for x in inputs], [x.float().requires_grad_() for x in inputs]
    starts = [torch.tensor(offsets, dtype=torch.int32).to("sim") for offsets in ([0, 4, 7], [0, 4, 9])]
    got = varlen_attn(*given, *starts, 4, 5, window_size=window, enable_gqa=True)
    behind = torch.tensor([0, 1, 2, 3, 106, 107, 108])[:, None] - torch.tensor([0, 1, 2, 3, *range(104, 109)])
    mask = (behind >= 0) & (behind <= (9 if window[0] < 0 else window[0]))
    want = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(0, 1) for x in plain), mask, enable_gqa=True)
    got.square().sum().backward(), want.square().sum().backward()
    for ours, theirs in zip(
        [got, *(x.grad for x in given)], [want.transpose(0, 1), *(x.grad for x in plain)], strict=True
    ):
        torch.testing.assert_close(ours.cpu().float(), theirs, atol=1e-2, rtol=1e-2)
