"""DeepSpeed's four memory estimators, answered by truezero's planner. Activations are left out, as in DeepSpeed."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from truezero.config import load_settings
from truezero.errors import ArgumentError
from truezero.features.memory.estimate import estimate

__all__ = [
    "estimate_zero2_model_states_mem_needs_all_cold",
    "estimate_zero2_model_states_mem_needs_all_live",
    "estimate_zero3_model_states_mem_needs_all_cold",
    "estimate_zero3_model_states_mem_needs_all_live",
]

# A model that is known only by its size is taken to have this many equal blocks.
_BLOCKS = 32
_MOST_BLOCKS = 1024


def estimate_zero2_model_states_mem_needs_all_live(
    model: nn.Module, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    _print_table(model, 2, num_gpus_per_node, num_nodes, additional_buffer_factor)


def estimate_zero3_model_states_mem_needs_all_live(
    model: nn.Module, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    _print_table(model, 3, num_gpus_per_node, num_nodes, additional_buffer_factor)


def estimate_zero2_model_states_mem_needs_all_cold(
    total_params: float, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    model = _model_of(total_params, total_params / _BLOCKS)
    _print_table(model, 2, num_gpus_per_node, num_nodes, additional_buffer_factor)


def estimate_zero3_model_states_mem_needs_all_cold(
    total_params: float,
    largest_layer_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    _print_table(
        _model_of(total_params, largest_layer_params), 3, num_gpus_per_node, num_nodes, additional_buffer_factor
    )


def _model_of(total: float, largest: float) -> nn.Module:
    if not 0 < largest <= total < torch.iinfo(torch.int64).max // 16:
        raise ArgumentError(f"The model has {total} parameters and its largest layer {largest}. Give positive counts.")
    size = max(int(largest), int(total) // _MOST_BLOCKS, 1)
    count, rest = divmod(int(total), size)
    return nn.Sequential(*(nn.Linear(each, 1, bias=False, device="meta") for each in [size] * count + [rest] if each))


def _print_table(model: nn.Module, stage: int, per_node: int, nodes: int, host_factor: float) -> None:
    if per_node < 1 or nodes < 1:
        raise ArgumentError(f"There are {nodes} nodes of {per_node} GPUs. Give at least 1 of each.")
    total = sum(param.numel() for param in model.parameters())
    print(f"Weights, gradients and Adam's state in bf16 at stage {stage}. `truezero plan` adds the activations.")
    print(f"{total / 1e6:,.0f}M parameters on {nodes} node(s) of {per_node} GPU(s).")
    print("  per CPU  |  per GPU |   Options")
    for options in _choices(stage):
        zero: dict[str, Any] = {key: {"device": device} for key, device in options.items()}
        settings = load_settings({"bf16": {"enabled": True}, "zero_optimization": {"stage": stage, **zero}})
        found = estimate(model, settings, per_node * nodes, {})
        host, names = found.host * per_node * host_factor, ", ".join(f"{key}={to}" for key, to in options.items())
        print(f" {host / 2**30:7.2f}GB | {found.peak / 2**30:6.2f}GB | {names}")


def _choices(stage: int) -> Iterator[dict[str, str]]:
    if stage == 3:
        yield {"offload_param": "cpu", "offload_optimizer": "cpu"}
    for device in ("cpu", "none"):
        yield ({"offload_param": "none"} if stage == 3 else {}) | {"offload_optimizer": device}
