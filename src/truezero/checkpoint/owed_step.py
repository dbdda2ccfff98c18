"""Resumes from a save that came between backward and step.

Most scripts start their loop again at the top, so the next forward pass takes the step that is owed. What such a script
does before that forward belongs to the next step: it clears the gradients, or sets a learning rate.
"""

import weakref
from typing import Any

import torch
from torch import nn

from truezero import torch_private
from truezero.checkpoint import live
from truezero.optim.checks import settings_of
from truezero.optim.wrapped import all_groups


def take_before_forward(engine: live.Engine) -> None:
    """Take the owed step before the next training forward pass, unless the script calls `step()` first."""
    reference, optimizer = weakref.ref(engine), engine._optimizer.updater.optimizer
    saved = [dict(group) for group in all_groups(optimizer)], settings_of(optimizer)

    @torch_private.never_compiled
    def on_forward(module: nn.Module, args: Any) -> None:
        engine = reference()
        if engine is None or engine._sharded.closed or engine._sharded.step_state.owed_step is None:
            hook.remove()
        elif module is engine._sharded.module and torch.is_grad_enabled():
            hook.remove()
            _take(engine, *saved)

    hook = nn.Module.register_forward_pre_hook(engine._sharded.module, on_forward, prepend=True)


def _take(engine: live.Engine, saved_groups: list[dict[str, Any]], saved_settings: list[dict[str, str]]) -> None:
    """Set aside what the script has prepared for its next step, take the owed one, and put that back."""
    model, optimizer = engine._sharded, engine._optimizer.updater.optimizer
    changes = []
    for group, now, old, before in zip(
        all_groups(optimizer), settings_of(optimizer), saved_groups, saved_settings, strict=False
    ):
        changed = {key: group[key] for key in before.keys() & now.keys() if now[key] != before[key]}
        changes.append((group, changed))
        group.update({key: old[key] for key in changed})
    try:
        with model.step_state.taking_owed_step(), torch.autocast(model.world.device.type, enabled=False):
            engine.step()
    finally:
        for group, changed in changes:
            group.update(changed)
