"""Restores what a script had set while it ran, such as `set_train_batch_size`, which a new engine's config lacks."""

from truezero import log
from truezero.checkpoint import live
from truezero.config import Batch
from truezero.errors import CheckpointError
from truezero.optim import clipping
from truezero.sharding.model import ShardedModel


def resumed_batch(model: ShardedModel, saved: dict[str, float]) -> Batch:
    """The batch that `model` will have after `restore`."""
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


def restore(engine: live.Engine, saved: dict[str, float]) -> None:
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
