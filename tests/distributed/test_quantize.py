import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from truezero.distributed import quantize

BLOCK = quantize.BLOCK


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


def through(bits, values, seed=0):
    payload = quantize.to_int8(values) if bits == 8 else quantize.to_int4(values, generator(seed))
    assert (payload.dtype, payload.numel()) == (torch.uint8, quantize.payload_bytes(values.numel(), bits))
    return (quantize.from_int8 if bits == 8 else quantize.from_int4)(payload)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("bits", "steps"), [(8, 0.5), (4, 1.0)])
def test_the_error_of_a_block_is_bounded_by_its_own_largest_value(bits, steps, dtype):
    reach = 3 if dtype == torch.float16 else 30
    values = (torch.randn(61, BLOCK, generator=generator()) * torch.logspace(-reach, reach, 61)[:, None]).to(dtype)
    before = values.clone()
    error = (through(bits, values.view(-1)).view(61, BLOCK) - values).abs()
    step = values.float().abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    # A scale is rounded up to bfloat16.
    assert (error <= steps * step * 1.012).all()
    assert torch.equal(values, before)


@pytest.mark.parametrize("bits", [8, 4])
def test_zeros_stay_zero(bits):
    values = torch.zeros(2 * BLOCK)
    values[3] = 5
    assert through(bits, values).nonzero().tolist() == [[3]]


def test_int4_rounding_has_no_bias():
    """Rounding to the nearest code would turn the many small values of this block into zeros every time."""
    block, draws = torch.cat([torch.linspace(-0.06, 0.06, BLOCK - 4), torch.tensor([1, -1, 0.99, -0.5])]), 20_000
    mean = through(4, block.repeat(draws)).view(draws, BLOCK).double().mean(0)
    standard_error = 0.5 / 7 / draws**0.5
    assert (mean - block).abs().max() < 4.5 * standard_error
    assert (mean - block).mean().abs() < 4.5 * standard_error / BLOCK**0.5


def test_int4_draws_only_from_its_own_generator():
    values, state = torch.randn(4 * BLOCK, generator=generator()), torch.get_rng_state()
    assert torch.equal(through(4, values, seed=1), through(4, values, seed=1))
    assert not torch.equal(through(4, values, seed=1), through(4, values, seed=2))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("bad", [float("inf"), float("-inf"), float("nan")])
@pytest.mark.parametrize("bits", [8, 4])
def test_a_non_finite_value_shows_in_its_block_and_no_other(bits, bad):
    values = torch.ones(3 * BLOCK)
    values[BLOCK + 5] = bad
    finite = through(bits, values).isfinite()
    assert not finite[BLOCK + 5]
    assert finite[:BLOCK].all() and finite[2 * BLOCK :].all()


@pytest.mark.parametrize("bits", [8, 4])
def test_extreme_finite_values_stay_finite(bits):
    assert through(bits, torch.tensor([3e38, 1e-44]).repeat_interleave(BLOCK)).isfinite().all()


@pytest.mark.parametrize("reach", [0, 3, 30])
def test_adding_payloads_equals_decoding_each(reach):
    rows = torch.randn(5, 3, 4 * BLOCK, generator=generator()) * torch.logspace(-reach, reach, 5)[:, None, None]
    payloads = quantize.to_int4(rows, generator())
    decoded = quantize.from_int4(payloads).double()
    decoded[2], payloads[2] = rows[2], 255
    error = (quantize.add_int4(rows[2], payloads, skip=2) - decoded.sum(0)).abs()
    assert (error <= 1e-6 * decoded.abs().max()).all()


@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
def test_a_non_finite_value_shows_in_a_sum_of_payloads(bad):
    rows = torch.zeros(3, 2 * BLOCK)
    rows[1, 5] = bad
    total = quantize.add_int4(rows[0], quantize.to_int4(rows, generator()), skip=0)
    assert not total[5].isfinite() and not total[BLOCK:].any()


def test_qgz_moves_under_25_bytes_of_memory_for_each_element():
    moved = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args, kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if not operator.is_view and "empty" not in str(operator):
                tensors = [each for each in (*args, result) if torch.is_tensor(each)]
                moved.append(sum(each.nbytes for each in tensors[operator is torch.ops.aten.copy_.default :]))
            return result

    gradient = torch.ones(8, 1 << 23, dtype=torch.bfloat16)
    with Counting():
        whole = torch.empty_like(gradient).copy_(gradient)
        quantize.add_int4(whole[0].clone(), quantize.to_int4(whole, generator()), skip=0)
    assert sum(moved) / gradient.numel() < 25
