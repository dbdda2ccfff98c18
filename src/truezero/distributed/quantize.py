"""Block-wise quantisation for the wire. A payload is bytes: the codes, then one bfloat16 scale for each block.

A block with an infinity or a NaN has such a scale, and so comes out non-finite.
"""

import torch
from torch import Tensor

BLOCK = 64
_SCALE = torch.bfloat16


def payload_bytes(numel: int, bits: int) -> int:
    return numel * bits // 8 + numel // BLOCK * _SCALE.itemsize


def step_size(values: Tensor, bits: int) -> Tensor:
    """The distance between two codes of each block. int8 errs by at most half of it, and int4 by less than one."""
    largest = values.reshape(-1, BLOCK).abs().amax(dim=1, keepdim=True).float()
    # Rounded up, so that no value falls outside the codes.
    return (largest * ((1 + torch.finfo(_SCALE).eps) / (2 ** (bits - 1) - 1))).to(_SCALE)


def _in_steps(values: Tensor, step: Tensor) -> Tensor:
    return values.reshape(-1, BLOCK).float().div(step).nan_to_num_(0.0, 0.0, 0.0)


def _pack(codes: Tensor, step: Tensor) -> Tensor:
    return torch.cat([codes.view(-1).view(torch.uint8), step.view(-1).view(torch.uint8)])


def _unpack(payload: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    blocks = payload.numel() // payload_bytes(BLOCK, bits)
    codes, step = payload.split(blocks * BLOCK * bits // 8)
    return codes.view(blocks, -1), step.view(_SCALE).view(blocks, 1).float()


def to_int8(values: Tensor) -> Tensor:
    step = step_size(values, 8)
    return _pack(_in_steps(values, step).round_().clamp_(-127, 127).to(torch.int8), step)


def from_int8(payload: Tensor) -> Tensor:
    codes, step = _unpack(payload, 8)
    return codes.view(torch.int8).float().mul_(step).view(-1)


def from_int8_into(whole: Tensor, payloads: Tensor) -> None:
    """`payloads` has a row for each equal part of `whole`. An accelerator decodes all in one kernel, with no copy."""
    parts = whole.view(len(payloads), -1, BLOCK)
    codes, steps = payloads.tensor_split([parts[0].numel()], dim=1)
    codes, steps = codes.view(torch.int8).view(parts.shape), steps.view(_SCALE).float().unsqueeze(2)
    rows = 1 if whole.is_cpu else len(payloads)
    for part, code, step in zip(parts.split(rows), codes.split(rows), steps.split(rows), strict=True):
        torch.mul(code, step, out=part)


def to_int4(values: Tensor, generator: torch.Generator) -> Tensor:
    """Rounds up or down at random, in proportion to the distance, so that the error has no bias."""
    step = step_size(values, 4)
    steps = _in_steps(values, step)
    steps += torch.rand(steps.shape, generator=generator, device=steps.device, dtype=steps.dtype)
    low, high = steps.floor_().clamp_(-7, 7).add_(8).to(torch.uint8).chunk(2, dim=1)
    return _pack(low | (high << 4), step)


def from_int4(payload: Tensor) -> Tensor:
    codes, step = _unpack(payload, 4)
    return torch.cat([codes & 15, codes >> 4], dim=1).float().sub_(8).mul_(step).view(-1)
