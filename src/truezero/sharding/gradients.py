"""Takes gradients from autograd, and decides when to ask for their reduction.

Gradients are additive, so a hook may ask whenever it seems worthwhile, and a sweep after backward takes the rest.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from truezero import log, torch_private
from truezero.errors import UsageError
from truezero.sharding.backward import tracker
from truezero.sharding.flat import Flat
from truezero.sharding.hidden import raw_grad
from truezero.sharding.registry import Slot
from truezero.sharding.totals import Edits, FlatGradient, Reduction
from truezero.transport.agreement import Verb
from truezero.transport.world import get_world

# A flat that lacks some gradients is reduced as it is once backward has moved this many flats on.
_MOST_INCOMPLETE = 4


class Gradients:
    """Those of one engine."""

    def __init__(self, flats: Iterable[Flat], reduction: Reduction) -> None:
        self.reduction = reduction
        self._agreement = get_world().agreement
        self.of_flats = [
            FlatGradient(flat, reduction) for flat in flats if flat.dtype.is_floating_point or flat.dtype.is_complex
        ]
        self._hooks = []
        self._told_of_drops = False
        # For each flat that backward has reached, the slots that are yet to come.
        self._missing: dict[FlatGradient, set[int]] = {}
        self._ready: dict[FlatGradient, None] = {}
        for gradient in self.of_flats:
            gradient.flat.gradient = gradient
            self._hooks += [self._hook(gradient, slot) for slot in gradient.flat.slots]

    def _hook(self, gradient: FlatGradient, slot: Slot) -> Any:
        """Frozen parameters get a hook too, since a script may thaw them."""
        param = slot.param
        assert param is not None
        with torch_private.subclasses_off():
            trainable, param.requires_grad = param.requires_grad, True
            hook = param.register_post_accumulate_grad_hook(functools.partial(self._arrived, gradient, slot))
            param.requires_grad = trainable
        return hook

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for gradient in self.of_flats:
            gradient.clear()
            gradient.flat.gradient = None
        self._hooks, self.of_flats = [], []

    def clear(self) -> None:
        for gradient in self.of_flats:
            gradient.clear()
            if gradient.flat.observer:
                gradient.flat.observer.gradients_dropped(gradient.flat.slots)

    def discard(self, *, set_to_none: bool = True) -> None:
        """What a script's `zero_grad` does."""
        self._agreement.catch_up()
        for gradient in self.of_flats:
            if set_to_none:
                gradient.reset()
            else:
                for slot in gradient.flat.slots:
                    gradient.zero(slot)

    @property
    def any(self) -> bool:
        return any(gradient.waiting or gradient.present for gradient in self.of_flats)

    def edits(self) -> dict[str, Edits]:
        found = ((gradient.flat, gradient.edits()) for gradient in self.of_flats)
        return {f"{flat.name} ({flat.slots[0].name})": edits for flat, edits in found if edits}

    def keep_only(self, wanted: Container[Slot]) -> dict[Slot, None]:
        """Discard the totals of all other slots, and give those of the wanted ones that any rank has used."""
        used: dict[Slot, None] = {}
        dropped = []
        for gradient in self.of_flats:
            for slot in (gradient.flat.slots[index] for index in sorted(gradient.present)):
                if slot in wanted:
                    used[slot] = None
                else:
                    gradient.discard(slot)
                    dropped.append(slot.name)
        if dropped and not self._told_of_drops:
            self._told_of_drops = True
            log.warn(
                f"{dropped[0]} is not in the engine's optimizer, and the step clears its gradient. Freeze it, add it "
                "to the optimizer, or step its own optimizer before engine.step()."
            )
        return used

    def squares(self) -> float:
        """The sum of the squares of this rank's totals. The one wait for the device in a step."""
        by_device: dict[torch.device, list[Tensor]] = {}
        for squares in (gradient.squares() for gradient in self.of_flats if gradient.present):
            by_device.setdefault(squares.device, []).append(squares)
        return sum(value for found in by_device.values() for value in torch.stack(found).tolist())

    def ask_for_all(self) -> None:
        """The sweep: queue the reduction of whatever still waits."""
        self._agreement.conclude()
        self._missing.clear()
        self._ready.clear()
        for gradient in self.of_flats:
            gradient.reach()
            if gradient.waiting:
                self._agreement.ask(Verb.REDUCE, gradient.number, gradient.request())

    def after_backward(self) -> None:
        if self._communicates:
            self._agreement.engage()
            self.ask_for_all()

    @property
    def _communicates(self) -> bool:
        window = self.reduction.window
        return not self.reduction.once_per_step or (window.closes and not window.muted)

    @torch_private.never_compiled
    def _arrived(self, gradient: FlatGradient, slot: Slot, param: nn.Parameter) -> None:
        with torch_private.subclasses_off():
            values = raw_grad.__get__(param)
            raw_grad.__set__(param, None)
        tracker.join(self.after_backward)
        if slot.flat.observer:
            slot.flat.observer.gradient_arrived(slot, values)
        if values is not None:
            if values.requires_grad:
                values = values.detach().clone()  # The graph may still need them as they are.
                gradient.had_graph.add(slot.index)
            gradient.contribute(slot, values, self._correction())
        if self._communicates:
            self._ask_when_worthwhile(gradient, slot)

    def _correction(self) -> float:
        """What turns the scaling that the loss had into the one that the totals have."""
        scaling, window = tracker.scaling, self.reduction.window
        if self.reduction.needs_scaled_loss and scaling.by_backward is None and scaling.by_scale is None:
            raise UsageError(
                "With fp16, a plain loss.backward() lets small gradients underflow. "
                "Call engine.backward(loss), or engine.scale(loss).backward()."
            )
        return window.loss_scale / (window.length if scaling.wants_average else 1) / scaling.applied

    def _ask_when_worthwhile(self, gradient: FlatGradient, slot: Slot) -> None:
        if gradient not in self._missing:
            with torch_private.subclasses_off():
                expected = [other for other in gradient.flat.slots if getattr(other.param, "requires_grad", False)]
            self._missing[gradient] = {other.index for other in expected}
        self._missing[gradient].discard(slot.index)
        if not self._missing[gradient]:
            finished = gradient
        elif len(self._missing) > _MOST_INCOMPLETE and gradient.flat.layout.numel >= self.reduction.bucket:
            finished = next(iter(self._missing))
        else:
            return
        del self._missing[finished]
        self._ready[finished] = None
        if sum(ready.flat.layout.numel for ready in self._ready) >= self.reduction.bucket:
            can_ride = self.reduction.rides_with_gathers and not self._agreement.has_queued(Verb.REDUCE)
            for ready in self._ready:
                if ready.waiting:
                    self._agreement.ask(Verb.REDUCE, ready.number, ready.request())
            self._ready.clear()
            if not can_ride:
                self._agreement.post()
