"""Warns unless every trainable parameter got a gradient and moved, and the ranks had different data."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from truezero.core.flat_param import ParamInfo
from truezero.core.runtime import runtime
from truezero.distributed.mesh import Mesh
from truezero.features.audit.findings import Tally, module_of
from truezero.features.audit.gradients import GradientCheck
from truezero.features.audit.sketch import digest, tensors_in
from truezero.features.audit.weights import WeightCheck

# If `lr * gradient` exceeds this fraction of the largest weight, any optimizer's step must change the weights.
_VISIBLE = 256 * torch.finfo(torch.float32).eps


class LearningCheck:
    def __init__(self, model: nn.Module, infos: Sequence[ParamInfo], mesh: Mesh, tally: Tally) -> None:
        self._model, self._infos, self._world, self._tally = model, infos, mesh.world, tally
        self._warn = functools.partial(tally.report, "learning")
        # The ranks before this one's sequence-parallel group, which are to have other batches.
        self._earlier_ranks = mesh.data_parallel_rank * mesh.sequence.size
        # The modules that ran with gradients on, in a checkpoint function or not.
        self._ran: set[str] = set()
        self._batches: list[int] = []
        self._before: dict[ParamInfo, tuple[int, float]] = {}

    def module_ran(self, name: str) -> None:
        self._ran.add(name)

    def batch_given(self, inputs: Any) -> None:
        self._batches += [digest(tensor) for tensor in tensors_in(inputs) if not isinstance(tensor, nn.Parameter)]

    def before_update(self, weights: WeightCheck, gradients: GradientCheck) -> None:
        """All ranks call this, before the gradients are concluded."""
        for info in self._trainable():
            largest = float(info.master_piece().abs().max()) if info.piece.numel else 0.0
            self._before[info] = weights.last_digest(info), largest
        mine = tuple(self._batches) or None, gradients.digest()
        reports = runtime.all_gather_object("auditing the batches", mine)
        for rank, (batches, produced) in enumerate(reports[: self._earlier_ranks]):
            if (batches and batches == mine[0]) or (produced and not batches and produced == mine[1]):
                self._warn(
                    "model",
                    f"This rank got the same batches as rank {rank}, so the batch is smaller than it seems.",
                    "a loader with no DistributedSampler, or data drawn from the same seed on every rank.",
                    "use the loader that initialize() returns, or seed the data with the rank.",
                    rank=self._world.rank,
                )
                break

    def after_update(
        self, weights: WeightCheck, gradients: GradientCheck, rates: Mapping[ParamInfo, float | None]
    ) -> None:
        """All ranks call this. `rates` has the optimizer's parameters, with None where a rate of 0 is no surprise."""
        mine = [(weights.last_digest(info) != before, largest) for info, (before, largest) in self._before.items()]
        by_name = dict(zip((info.name for info in self._before), mine, strict=True))
        reports = runtime.all_gather_object("auditing the update", (by_name, self._ran))
        if self._world.rank:
            return
        ran = set().union(*(names for _, names in reports))
        pieces = {info: [found[info.name] for found, _ in reports if info.name in found] for info in self._before}
        largest = {info: max(size for _, size in found) for info, found in pieces.items()}
        # Whatever lies behind a matrix or a gate that starts at zero, as LoRA's B does, has no gradient yet.
        closed_gate = any(not size and not info.name.endswith("bias") for info, size in largest.items())
        excused = _left_out_at_random(self._model, pieces, gradients, [names for _, names in reports])
        for info, found in pieces.items():
            size = gradients.typical_size(info) if gradients.reached(info) else None
            rate, moved = rates.get(info), any(changed for changed, _ in found)
            if info not in rates:
                advice = "add it to the optimizer, or set requires_grad to False."
                cause = "the optimizer was built before the parameter was added or thawed, or from a filtered list."
                self._warn(info, "This parameter is trainable, but is not in the optimizer.", cause, advice)
            elif size is None and ".experts." in f".{info.name}" and module_of(info.name) not in ran:
                self._tally.counts["learning", "of experts that got no token"] += 1
            elif size is None and info in excused:
                self._tally.counts["learning", "were left out by LayerDrop"] += 1
            elif size is None:
                self._warn(info, "This parameter got no gradient on any rank.", *_why_no_gradient(info, ran))
            elif size == 0 and not closed_gate and not info.name.endswith("bias") and info.shape.numel() > 1:
                cause = "a rounding or comparison with no gradient, labels that are all ignored, or an underflow."
                self._warn(info, "This parameter's gradient is zero throughout.", cause, "check the loss and labels.")
            elif rate == 0 and not moved:
                advice = "give its group a learning rate, or set requires_grad to False."
                self._warn(info, "This parameter did not move.", "its learning rate is 0.", advice)
            elif rate and not moved and rate * min(size, 1.0) > _VISIBLE * largest[info]:
                cause = "the optimizer skips it, or writes to a copy of its own."
                self._warn(info, "This parameter has a gradient, but did not move.", cause, "try a torch optimizer.")
            else:
                self._tally.counts["learning", "parameters moved" if moved else "had no reason to move yet"] += 1

    def _trainable(self) -> list[ParamInfo]:
        return [info for info in self._infos if getattr(info.param, "requires_grad", False) and info.shape.numel()]


def _left_out_at_random(
    model: nn.Module, infos: Collection[ParamInfo], gradients: GradientCheck, ran_by_rank: Sequence[set[str]]
) -> set[ParamInfo]:
    """The parameters whose missing gradient LayerDrop can explain."""
    parents = {name: module for name, module in model.named_modules() if _drops_layers(module)}
    for parent, module in parents.items():
        for name, stack in module.named_children():
            if isinstance(stack, nn.ModuleList) and len(stack):
                layers = {f"{parent}.{name}.{index}".lstrip(".") for index in range(len(stack))}
                # Skipping a whole decoder also cuts off the encoder.
                if any((parent or "model") in ran and layers.isdisjoint(ran) for ran in ran_by_rank):
                    return set(infos)
    reached = {_in_any_layer(info) for info in infos if parents and gradients.reached(info)}
    return {info for info in infos if _in_any_layer(info) in reached}


def _drops_layers(module: nn.Module) -> bool:
    rates = (getattr(parent, "layerdrop", None) for parent in (module, vars(module).get("config")))
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _in_any_layer(info: ParamInfo) -> str:
    return re.sub(r"\.\d+\.", ".", info.name, count=1)


def _why_no_gradient(info: ParamInfo, ran: set[str]) -> tuple[str, str]:
    if module_of(info.name) in ran:
        return (
            "its module ran, but outside the graph: behind a reentrant checkpoint whose inputs need no gradient, under "
            "no_grad or detach, or with a result that the loss does not use.",
            "pass use_reentrant=False to the checkpoint, or call model.enable_input_require_grads().",
        )
    return (
        "its module is not used, or is behind a reentrant checkpoint whose inputs need no gradient.",
        "freeze it if it is not meant to be used. Otherwise pass use_reentrant=False to the checkpoint.",
    )
