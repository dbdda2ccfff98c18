"""The optimizer that `initialize` returns, with the further methods of DeepSpeed's ZeRO optimizers."""

import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from truezero.compat.deepspeed.lacking import OF_OPTIMIZER, missing_attribute
from truezero.compat.deepspeed.offload_states import empty_partition_cache, offload_states, reload_states
from truezero.core.runtime import runtime
from truezero.errors import ArgumentError, UsageError
from truezero.optim.sharded import ShardedOptimizer
from truezero.sharding.model import ShardedModel


class _ModuleWithoutHooks:
    def named_parameters(self, recurse: bool = True) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(())

    def ds_external_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(())


@dataclass
class DeepSpeedZeRoOffload:
    """What trl and open-instruct take apart before they generate on gathered weights, and put together afterwards.

    truezero's hooks leave alone what the user has gathered, so there is nothing to remove or restore.
    """

    module: _ModuleWithoutHooks = field(default_factory=_ModuleWithoutHooks)
    forward_hooks: list[Any] = field(default_factory=list)
    backward_hooks: list[Any] = field(default_factory=list)

    def _register_deepspeed_module(self, module: _ModuleWithoutHooks | None = None) -> None:
        pass

    setup_zero_stage3_hooks = _register_hooks_recursively = _register_deepspeed_module


class ZeROOptimizer(ShardedOptimizer):
    """What `initialize` returns at stage 0. The subclasses exist because scripts detect the stage by the class."""

    offload_states = offload_states
    reload_states = reload_states
    empty_partition_cache = empty_partition_cache

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            inner = vars(self).get("optimizer")
            raise missing_attribute("optimizer", inner, name, OF_OPTIMIZER) from None

    @property
    def parameter_offload(self) -> DeepSpeedZeRoOffload:
        return DeepSpeedZeRoOffload()

    @property
    def clip_grad(self) -> float:
        return self.model.settings.gradient_clipping

    @clip_grad.setter
    def clip_grad(self, limit: float) -> None:
        agree_on(limit, "setting clip_grad", self.model)
        self.model.settings.gradient_clipping = self.model.overrides["clip_grad"] = float(limit)

    def get_lr(self, *args: Any) -> Any:
        """The first group's learning rate. An optimizer that has such a method of its own keeps it."""
        own = getattr(self.optimizer, "get_lr", None)
        return own(*args) if own else self.updater.optimizer.param_groups[0]["lr"]

    def set_lr(self, lr: float) -> None:
        for group in self.param_groups:
            group["lr"] = lr

    def refresh_fp32_params(self) -> None:
        """Carry edits of the weights into the masters now. The next step would do that too. All ranks call this."""
        self.model.synchronize("refreshing the masters")

    @property
    def dynamic_loss_scale(self) -> bool:
        return self.loss_scaler.dynamic

    def _get_loss_scale(self) -> float:
        return self.loss_scaler.cur_scale

    def _set_loss_scale(self, scale: float) -> None:
        """All ranks call this, with no gradients pending. A dynamic scale goes on from there."""
        scale = scale.item() if isinstance(scale, Tensor) else scale
        if not isinstance(scale, numbers.Real) or not 0 < scale < math.inf:
            raise ArgumentError(f"The loss scale is {scale!r}. Give a positive number.")
        has_grads = agree_on(scale, "setting the loss scale", self.model)
        if scale != self._get_loss_scale():
            if has_grads:
                raise UsageError("The gradients so far have the old loss scale. Set it directly after an update.")
            self.model.step_state.set_loss_scale(scale)
        if not self.loss_scaler.dynamic:
            self.model.overrides["loss_scale"] = float(scale)

    loss_scale = cur_scale = property(_get_loss_scale, _set_loss_scale)

    def override_loss_scale(self, loss_scale: float) -> None:
        """Set the scale, and from now on leave it to the script."""
        self._set_loss_scale(loss_scale)
        self.loss_scaler.dynamic, self.model.overrides["loss_scale"] = False, self._get_loss_scale()


class DeepSpeedZeroOptimizer(ZeROOptimizer):
    """The optimizer of stages 1 and 2."""


class DeepSpeedZeroOptimizer_Stage3(ZeROOptimizer):
    """The optimizer of stage 3."""


BY_STAGE = (ZeROOptimizer, DeepSpeedZeroOptimizer, DeepSpeedZeroOptimizer, DeepSpeedZeroOptimizer_Stage3)


def agree_on(value: object, activity: str, model: ShardedModel) -> bool:
    """Raise unless all ranks pass the same `value`. Returns whether any of them has gradients."""
    values, has_grads = zip(*runtime.all_gather_object(activity, (value, model.grads.has_grads)), strict=True)
    if len(set(values)) > 1:
        raise ArgumentError(f"The ranks are {activity} to different values: {list(values[:8])}. Give all the same.")
    return any(has_grads)
