"""Groups a model's parameters into flats, and gives each a placement."""

import inspect
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from truezero import torch_private
from truezero.config import Settings
from truezero.config.settings import check_divides
from truezero.distributed.mesh import DATA_PARALLEL, REPLICATE, SHARD, MeshShape, size_along
from truezero.plan.experts import expert_weights
from truezero.plan.layout import ExpertLayout, Layout
from truezero.plan.placement import ON_DEVICE, Placement, TierSpec, mesh_shape
from truezero.plan.units import UnitPlan, plan_units

# The dtypes that mixed precision casts.
CAST_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Persistent weights of neighbouring units share a flat up to this many elements, which merges their messages.
_PERSISTENT_FLAT = 1 << 20
# Trainable weights count as adapters if they are at most this share of the model, and this many elements.
_ADAPTER_SHARE, _MOST_ADAPTERS = 0.02, 1 << 27
_ADAPTER_FLAT = 1 << 22

# For each quantised weight, by its name: the tensors that hold its values, by theirs.
Parts = Mapping[str, Mapping[str, nn.Parameter]]


@dataclass(frozen=True, eq=False)
class FlatPlan:
    """Parameters with one placement, which share one buffer and so one all-gather and one reduce-scatter."""

    unit_name: str
    placement: Placement
    shapes: dict[str, torch.Size]

    @property
    def numel(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    def layout(self, mesh: MeshShape) -> Layout:
        numels, ranks = [shape.numel() for shape in self.shapes.values()], size_along(mesh, self.placement.shard_axes)
        expert_shards = self.placement.expert_shards
        return ExpertLayout(numels, ranks, expert_shards) if expert_shards > 1 else Layout(numels, ranks)


@dataclass(frozen=True)
class ShardPlan:
    """Names modules and parameters and holds neither, so a model on the meta device gives the same plan."""

    mesh_shape: MeshShape
    units: list[UnitPlan]
    flats: list[FlatPlan]


def make_plan(
    model: nn.Module,
    settings: Settings,
    ranks: int,
    *,
    trains: bool = True,
    leaves: Container[nn.Module] = (),
    leave_out: Container[str] = (),
    parts: Parts | None = None,
) -> ShardPlan:
    """16-bit weights get fp32 masters only if the engine `trains`. The parameters in `leave_out` go in no flat.

    A quantised weight is planned as its `parts`, and without any it stays whole.
    """
    shape, zero = mesh_shape(settings, ranks), settings.zero
    # A group larger than the job is the whole job, within which weights are gathered anyway.
    hpz_size = zero.hpz_partition_size if zero.hpz_partition_size <= shape[SHARD] else 1
    if zero.stage == 3:
        check_divides("zero_hpz_partition_size", hpz_size, shape[SHARD], "ranks that share the weights")
    experts = expert_weights(model, settings.expert_ranks)
    units = plan_units(model, settings, leaves, experts)
    parts = parts or {}
    for unit in units:
        unit.uses, unit.owns = (
            [each for name in names for each in parts.get(name, [name])] for names in (unit.uses, unit.owns)
        )
    packed = {name: part for of_weight in parts.values() for name, part in of_weight.items()}
    groups = list(_group_parameters(model, units, settings, leave_out, experts, packed))
    # `ratio` offloads whole flats, from the first on.
    to_offload = zero.offload_optimizer.ratio * sum(_numel(shapes) for _, kind, shapes in groups if kind.trainable)
    flats = []
    for unit, kind, shapes in groups:
        flats.append(FlatPlan(unit.name, _place(kind, settings, hpz_size, trains, offloaded=to_offload > 0), shapes))
        to_offload -= _numel(shapes) * kind.trainable
    return ShardPlan(shape, units, flats)


def can_train(dtype: torch.dtype) -> bool:
    """Whether a parameter can have a gradient. Integers cannot, and torch has no arithmetic for eight-bit floats."""
    return (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1


def is_quantized(param: torch.Tensor) -> bool:
    """Whether a weight is more than its own elements, as those of bitsandbytes and torchao are."""
    own_dispatch = type(param).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return own_dispatch or hasattr(param, "quant_state") or hasattr(param, "SCB") or param.layout != torch.strided


def kept_in_fp32(model: nn.Module, *, strict_only: bool = False) -> Iterator[nn.Parameter]:
    """The parameters that the model or a part of it lists, as transformers does: by a pattern in their names."""
    lists = ("_keep_in_fp32_modules_strict", *(() if strict_only else ("_keep_in_fp32_modules",)))
    for module in model.modules():
        if patterns := [pattern for name in lists for pattern in inspect.getattr_static(module, name, None) or ()]:
            listed = re.compile("|".join(pattern.replace("*", ".*") for pattern in patterns))
            yield from (param for name, param in module.named_parameters() if listed.search(name))


class _Kind(NamedTuple):
    """What parameters must have in common to share a flat."""

    dtype: torch.dtype
    trainable: bool
    persistent: bool
    # The path of their module, if they are experts that are spread over the ranks.
    experts: str | None
    packed: bool


def _group_parameters(
    model: nn.Module,
    units: list[UnitPlan],
    settings: Settings,
    leave_out: Container[str],
    experts: Mapping[nn.Parameter, str],
    packed: Mapping[str, nn.Parameter],
) -> Iterator[tuple[UnitPlan, _Kind, dict[str, torch.Size]]]:
    """Yields each flat when it is begun. Its shapes are complete once the iterator has ended."""
    params, zero = {**dict(model.named_parameters()), **packed}, settings.zero
    # torch's batch norm wants its weights in the dtype of its statistics, and buffers keep theirs.
    norms = filter(torch_private.keeps_running_statistics, model.modules())
    uncast = {param for norm in norms for param in norm.parameters(recurse=False)}
    uncast |= {param for param in kept_in_fp32(model) if param.dtype == torch.float32}
    uncast |= set(packed.values())
    # Adapters would double each unit's collectives for a few bytes, so those of several units travel together.
    has_adapters = zero.param_persistence_threshold > 0 and _only_adapters_train(model)
    persistent_numel, full = 0, _ADAPTER_FLAT if has_adapters else _PERSISTENT_FLAT
    filling: dict[_Kind, dict[str, torch.Size]] = {}
    for unit in units:
        for name in unit.owns:
            param = params[name]
            if name in leave_out or (is_quantized(param) and name not in packed):
                continue
            cast = settings.dtype != torch.float32 and param.dtype in CAST_DTYPES and param not in uncast
            small = max(param.numel(), 1) <= zero.param_persistence_threshold
            small |= has_adapters and param.requires_grad and param.numel() <= _PERSISTENT_FLAT
            fits = persistent_numel + param.numel() <= zero.model_persistence_threshold
            persistent = param not in experts and (zero.stage < 3 or (small and fits))
            dtype = settings.dtype if cast else param.dtype
            kind = _Kind(dtype, param.requires_grad, persistent, experts.get(param), name in packed)
            persistent_numel += param.numel() * kind.persistent
            if kind not in filling:
                yield unit, kind, filling.setdefault(kind, {})
            filling[kind][name] = param.shape
        filling = {kind: shapes for kind, shapes in filling.items() if kind.persistent and _numel(shapes) < full}


def _only_adapters_train(model: nn.Module) -> bool:
    trainable = sum(param.numel() for param in model.parameters() if param.requires_grad)
    return 0 < trainable <= min(_MOST_ADAPTERS, _ADAPTER_SHARE * sum(param.numel() for param in model.parameters()))


def _numel(shapes: dict[str, torch.Size]) -> int:
    return sum(shape.numel() for shape in shapes.values())


def _place(kind: _Kind, settings: Settings, hpz_size: int, trains: bool, offloaded: bool) -> Placement:
    zero, updated = settings.zero, kind.trainable and trains and can_train(kind.dtype)
    is_expert_parallel = kind.experts is not None
    # ZeRO++ saves on the all-gathers of whole units, which expert parallelism does not need.
    is_gathered, is_sharded = not (kind.persistent or is_expert_parallel), zero.stage > 0 or is_expert_parallel
    param_tier = ON_DEVICE if kind.persistent or zero.stage < 3 else TierSpec.from_config(zero.offload_param)
    optimizer_tier = TierSpec.from_config(zero.offload_optimizer)
    master_tier = param_tier if not updated else optimizer_tier if offloaded else ON_DEVICE
    wants_int8 = zero.quantized_weights or (zero.quantized_nontrainable_weights and not kind.trainable)
    is_roundable = kind.dtype.is_floating_point and kind.dtype.itemsize > 1 and not kind.packed
    is_widened = updated and not settings.has_16_bit_masters
    return Placement(
        dtype=kind.dtype,
        master_dtype=torch.promote_types(kind.dtype, torch.float32) if is_widened else kind.dtype,
        trainable=kind.trainable,
        persistent=kind.persistent,
        is_stage3=zero.stage == 3,
        shard_axes=(SHARD,) if is_sharded else (),
        replica_axes=(REPLICATE,) if is_sharded else DATA_PARALLEL,
        expert_shards=settings.expert_ranks if is_expert_parallel else 1,
        master_tier=master_tier,
        optimizer_tier=master_tier if kind.trainable else optimizer_tier,
        cache_tier=param_tier,
        quantized=wants_int8 and is_gathered and is_roundable,
        packed=kind.packed,
        hpz_size=hpz_size if is_gathered else 1,
        narrow_master=settings.has_16_bit_masters,
        narrow_moments=settings.has_16_bit_moments,
    )
