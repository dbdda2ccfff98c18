"""Block-wise quantisation for the wire. A payload is bytes: the codes, then one bfloat16 scale for each block.

A block with an infinity or a NaN has such a scale, and so comes out non-finite.
"""

import math

import torch
from torch import Tensor

BLOCK = 64
_SCALE = torch.bfloat16
_ZERO_CODE = 8
_FP32_EXPONENT = 0x7F800000
# From here to twice this, fp16 holds exactly the whole numbers.
_WHOLE_NUMBERS_FROM = 1024
# Random numbers repeat after this many blocks, so that they stay in the cache. It is prime, unlike a matrix's width.
_NOISE_BLOCKS = 16381
# A CPU kernel first copies its arguments into one dtype, so it gets a part of each tile at a time.
_CPU_BLOCKS = 1024


def payload_bytes(numel: int, bits: int) -> int:
    return numel * bits // 8 + numel // BLOCK * _SCALE.itemsize


def step_size(values: Tensor, bits: int) -> Tensor:
    """The distance between two codes of each block. int8 errs by at most half of it, and int4 by less than one."""
    largest = torch.linalg.vector_norm(values.reshape(-1, BLOCK), math.inf, dim=1, keepdim=True).float()
    # Rounded up, so that no value falls outside the codes.
    return (largest * ((1 + torch.finfo(_SCALE).eps) / (2 ** (bits - 1) - 1))).to(_SCALE)


def _in_steps(values: Tensor, step: Tensor) -> Tensor:
    return values.reshape(-1, BLOCK).float().div(step).nan_to_num_(0.0, 0.0, 0.0)


def _pack(codes: Tensor, step: Tensor) -> Tensor:
    return torch.cat([codes.view(-1).view(torch.uint8), step.view(-1).view(torch.uint8)])


def to_int8(values: Tensor) -> Tensor:
    step = step_size(values, 8)
    return _pack(_in_steps(values, step).round_().clamp_(-127, 127).to(torch.int8), step)


def from_int8(payload: Tensor) -> Tensor:
    codes, step = payload.split(payload.numel() // payload_bytes(BLOCK, 8) * BLOCK)
    return codes.view(torch.int8).view(-1, BLOCK).float().mul_(step.view(_SCALE).unsqueeze(1)).view(-1)


def from_int8_into(whole: Tensor, payloads: Tensor) -> None:
    """`payloads` has a row for each equal part of `whole`. An accelerator decodes all in one kernel, with no copy."""
    parts = whole.view(len(payloads), -1, BLOCK)
    codes, steps = payloads.tensor_split([parts[0].numel()], dim=1)
    codes, steps = codes.view(torch.int8).view(parts.shape), steps.view(_SCALE).float().unsqueeze(2)
    rows = 1 if whole.is_cpu else len(payloads)
    for part, code, step in zip(parts.split(rows), codes.split(rows), steps.split(rows), strict=True):
        torch.mul(code, step, out=part)


def to_int4(values: Tensor, generator: torch.Generator) -> Tensor:
    """One payload for each row. Values round up or down at random, so that the error has no bias.

    Every pass over the values costs device time, so each kernel here does several things.
    """
    blocks = values.reshape(-1, BLOCK)
    step = step_size(blocks, 4).clamp_min_(torch.finfo(_SCALE).tiny)
    # Storing a sum in this dtype rounds it to a whole number, which then stands in its lowest bits.
    rounded = torch.empty_like(blocks, dtype=torch.float16)
    noise = _noise(min(len(blocks), _NOISE_BLOCKS), generator, values.device)
    whole_tiles = len(blocks) - len(blocks) % len(noise)
    for part, tile in ((slice(whole_tiles), noise), (slice(whole_tiles, None), noise[: len(blocks) - whole_tiles])):
        if len(tile):
            tiled, steps, out = (each[part].unflatten(0, (-1, len(tile))) for each in (blocks, step, rounded))
            size = _CPU_BLOCKS if values.is_cpu else len(tile)
            for pieces in zip(*(each.split(size, dim=-2) for each in (tile, tiled, steps, out)), strict=True):
                torch.addcdiv(*pieces[:3], out=pieces[3])
    payload = values.new_empty((*values.shape[:-1], payload_bytes(values.shape[-1], 4)), dtype=torch.uint8)
    codes, scales = _int4_parts(payload)
    low, high = rounded.view(torch.int16).view(*codes.shape[:-1], BLOCK).chunk(2, dim=-1)
    torch.add(low, high, alpha=16, out=codes)
    scales.copy_(step.view(scales.shape))
    return payload


def _noise(blocks: int, generator: torch.Generator, device: torch.device) -> Tensor:
    """Uniform within half a code of the code for zero, but never exactly half, so that a zero stays zero."""
    levels = 1 << 12
    drawn = torch.randint(levels, (blocks, BLOCK), generator=generator, device=device, dtype=torch.float32)
    return drawn.div_(levels).add_(_WHOLE_NUMBERS_FROM + _ZERO_CODE - 0.5 + 0.5 / levels)


def _int4_parts(payload: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the codes, [..., blocks, BLOCK / 2], and of the scales, [..., blocks, 1]."""
    blocks = payload.shape[-1] // payload_bytes(BLOCK, 4)
    codes, scales = payload.tensor_split([blocks * BLOCK // 2], dim=-1)
    return codes.unflatten(-1, (blocks, -1)), scales.view(_SCALE).unsqueeze(-1)


def _unpacked(codes: Tensor) -> Tensor:
    unpacked = codes.new_empty((*codes.shape[:-1], BLOCK))
    torch.bitwise_and(codes, 15, out=unpacked[..., : BLOCK // 2])
    torch.bitwise_right_shift(codes, 4, out=unpacked[..., BLOCK // 2 :])
    return unpacked


def from_int4(payload: Tensor) -> Tensor:
    """A row of fp32 values for each row of `payload`."""
    codes, scales = _int4_parts(payload)
    return torch.mul(_unpacked(codes).view(torch.int8).sub_(_ZERO_CODE), scales.float()).flatten(-2)


def add_int4(own: Tensor, payloads: Tensor, skip: int) -> Tensor:
    """`own` plus the rows of `from_int4(payloads)` but row `skip`, in fp32, with half the memory traffic."""
    codes, scales = _int4_parts(payloads)
    steps = scales.float()
    steps[skip] = 0
    # Counted in a power of two near the largest step, a code times a step fits fp16 exactly.
    largest = steps.amax(0).clamp_min_(torch.finfo(_SCALE).tiny)
    unit = largest.view(torch.int32).bitwise_and_(_FP32_EXPONENT).view(torch.float32)
    steps = steps.div_(unit).half()
    terms = torch.addcmul(steps * -_ZERO_CODE, _unpacked(codes), steps)
    total = terms.sum(0, dtype=torch.float32)
    return torch.addcmul(own.view(total.shape), total, unit).flatten(-2)
