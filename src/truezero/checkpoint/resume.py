"""Restores what a run had under way: the settings that its script had changed, and a step that it still owed."""

import weakref
from typing import Any

import torch
from torch import nn

from truezero import log, torch_private
from truezero.checkpoint import live
from truezero.config import Batch
from truezero.errors import CheckpointError
from truezero.optim import clipping
from truezero.optim.checks import settings_of
from truezero.optim.wrapped import all_groups
from truezero.sharding.model import ShardedModel


def resumed_batch(model: ShardedModel, saved: dict[str, float]) -> Batch:
    """The batch that `model` will have after `restore_overrides`."""
    micro_batch = int(saved.get("micro_batch_size", model.batch.micro_batch_size))
    per_micro_step = micro_batch * model.mesh.data_parallel_size
    length, rest = divmod(int(saved.get("train_batch_size", 0)), per_micro_step)
    if rest and "train_batch_size" not in model.overrides:
        raise CheckpointError(
            f"The saved run had called set_train_batch_size({saved['train_batch_size']:.0f}), which is no multiple of "
            f"the {per_micro_step} samples that all ranks now have in one micro-batch. Call it with a size that is, "
            "before the load."
        )
    length = model.batch.accumulation if rest or not length else length
    return Batch(length * per_micro_step, micro_batch, length)


def restore_overrides(engine: live.Engine, saved: dict[str, float]) -> None:
    """Repeat calls such as `set_train_batch_size`, which a new engine's config lacks."""
    model, saved = engine._sharded, dict(saved)
    if saved.pop(clipping.DEFAULT_LIMIT, None) is not None:
        clipping.drop_default(model)
    if not saved:
        return
    batch = resumed_batch(model, saved)
    model.overrides |= saved
    model.set_batch(batch)
    if "clip_grad" in saved:
        model.settings.gradient_clipping = saved["clip_grad"]
    if "loss_scale" in saved:
        model.step_state.set_loss_scale(saved["loss_scale"])
        engine._optimizer.loss_scaler.dynamic = False
    values = ", ".join(f"{name} = {model.overrides[name]:g}" for name in saved)
    log.inform(f"As the saved run had set: {values}. To change that, set it after the load.")


def step_before_forward(engine: live.Engine) -> None:
    """After a save between backward and step: take that step before the next forward pass, unless the script does.

    Most scripts start their loop again at the top. What they do before that pass belongs to the next step: they clear
    the gradients, or set a learning rate.
    """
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
