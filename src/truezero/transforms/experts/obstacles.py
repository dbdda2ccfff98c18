"""Finds why a call's tokens cannot travel, in ways that the proof on one batch could miss."""

import math
from collections.abc import Callable, Sequence, Sized
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.errors import TruezeroError
from truezero.transforms.base.autotuning import untuned
from truezero.transforms.base.module_state import ModuleState
from truezero.transforms.base.script_hooks import script_hooks_off
from truezero.transforms.base.snapshot import Path
from truezero.transforms.base.transform import is_proving
from truezero.transforms.experts.layer import Layer, Mode
from truezero.transforms.experts.local_experts import LocalExperts

_MOST_REMEMBERED = 8


class Obstacles:
    """One layer's checks. They run at each call, since the script can change the module at any step."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        # The latest `Mode.attributes` that have passed the probe.
        self._probed: list[bytes] = []
        self._problem_in_proof: str | None = None

    def find(self, args: list[Any], state: ModuleState, mode: Mode) -> str | None:
        layer = self._layer
        is_usual = len(args) == 3 and all(type(each) is Tensor and each.ndim == 2 for each in args)
        if not is_usual or args[1].shape != args[2].shape or len(args[0]) != len(args[1]):
            return "the experts are not called with just hidden states, expert indexes and routing weights"
        if layer.has_stand_ins:
            return "other tensors stand in for the experts' parameters"
        if not torch_private.saved_hooks_allowed():
            return "the experts run inside a torch.func transform"
        if any(wrapper.disable_adapters and wrapper.merged for wrapper in layer.wrappers):
            return "peft is about to take a merged adapter out of the weights"
        own = {*map(id, layer.params), *map(id, layer.module.modules())}
        for path, value in state.values().items():
            if problem := self._problem_with(path, value, is_own=id(value) in own):
                name = next((key for key in reversed(path) if isinstance(key, str) and key != "cell_contents"), "")
                return f"the experts use {name or type(value).__name__}, which {problem}"
        if mode.attributes not in self._probed:
            if problem := self._probe(args[0], args[2], mode):
                return f"the experts {problem}"
            self._probed = [mode.attributes, *self._probed[: _MOST_REMEMBERED - 1]]
        if is_proving() and torch.is_grad_enabled():
            self._problem_in_proof = self._probe_slots(args[0], args[2], mode)
        return self._problem_in_proof

    def _problem_with(self, path: Path, value: Any, *, is_own: bool) -> str | None:
        if isinstance(value, nn.Parameter):
            return None if is_own else "is no weight of theirs"
        if isinstance(value, nn.Module) and not is_own and next(value.parameters(), None) is not None:
            return "has weights that are not theirs"
        # An owner numbers its experts from 0, and would read the wrong entries.
        shape = getattr(value, "shape", None) if hasattr(type(value), "ndim") else _shape_of_container(value)
        if self._layer.count in (shape or ()):
            return "has an entry for each expert"
        if isinstance(value, Tensor) and not _is_equal(value, self._layer.constants.get(path)):
            return "has changed since initialize()"
        return None

    def _probe_slots(self, hidden: Tensor, routing: Tensor, mode: Mode) -> str | None:
        """An owner computes several ranks' tokens together, and the proof has only this rank's. So try on one expert
        whether a token reaches another, and whether backward gives anything for a gradient of zero."""
        with torch_private.unobserved(), torch.autograd.set_multithreading_enabled(False):
            experts = self._one_expert(_irregular, mode, trains=True)
            tokens = _irregular((2, hidden.shape[1]), dtype=hidden.dtype, device=hidden.device)
            slots = routing.new_zeros(2), routing.new_ones(2)
            found = [*experts.gradients(tokens.clone(), *slots, 0 * tokens), *experts.weight_gradients().values()]
            if any(each.nan_to_num(0, 0, 0).any() for each in found):
                return "the experts add a gradient in their own backward, which would come from other ranks' tokens"
            with torch.no_grad():
                usual = experts.compute(tokens.clone(), *slots)[1]
                tokens[0] = torch.nan
                has_spread = experts.compute(tokens, *slots)[1].isnan().sum() > usual.isnan().sum()
        return "the experts mix tokens, which would come from other ranks" if has_spread else None

    def _one_expert(self, values: Callable[..., Tensor], mode: Mode, *, trains: bool) -> LocalExperts:
        """With made-up weights, and no adapters."""
        layer, mode = self._layer, mode._replace(adapters=())
        weights = {
            param: values(
                (1, *param.shape[1:]) if param in layer.expert_weights else param.shape,
                dtype=param.dtype,
                device=layer.device,
            )
            for param in layer.used_in(mode)
        }
        return LocalExperts(layer, range(1), weights, mode, list(weights) if trains else [])

    def _probe(self, hidden: Tensor, routing: Tensor, mode: Mode) -> str | None:
        """Run one token through one expert of zeros."""
        layer = self._layer
        with torch_private.unobserved(), torch_private.as_in_a_script(), script_hooks_off(layer.module):
            experts = self._one_expert(torch.zeros, mode, trains=False)
            with experts.as_only_experts(), untuned():
                before = ModuleState(layer.module, layer.device)
                versions = {each: torch_private.version_of(each) for each in layer.constants.values()}
                try:
                    experts.forward(hidden.new_zeros(1, hidden.shape[1]), routing.new_zeros(1), routing.new_zeros(1))
                except TruezeroError:
                    raise
                except Exception as error:  # Whatever the model's own code raises.
                    return f"fail when a rank has only some of them ({error!r})"
                if before.has_drawn():
                    return "draw random numbers, which an owner could not draw again in backward"
                if before.has_changed() or any(torch_private.version_of(each) != old for each, old in versions.items()):
                    return "keep something from each call, which would come from other ranks' tokens"
        return None


def _irregular(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Small values that need no generator."""
    return torch.arange(math.prod(shape), dtype=torch.float32, device=device).sin_().div_(8).to(dtype).view(shape)


def _shape_of_container(value: Any) -> tuple[int, ...]:
    return (len(value),) if isinstance(value, Sized) and not isinstance(value, str | type) else ()


def _is_equal(tensor: Tensor, constant: Tensor | None) -> bool:
    if constant is None or tensor.requires_grad or (tensor.dtype, tensor.device) != (constant.dtype, constant.device):
        return False
    with torch_private.unobserved():
        return torch.equal(tensor, constant)
