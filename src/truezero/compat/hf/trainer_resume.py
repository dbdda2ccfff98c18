"""Lets transformers' Trainer resume an engine from a checkpoint that it has saved under DDP or FSDP2."""

import functools
from pathlib import Path
from typing import Any

from truezero.compat.alias import is_engine


def adapt_trainer(module: Any) -> None:
    """Patch `transformers.trainer`, which knows only DeepSpeed's checkpoints when it has a DeepSpeed config."""
    plain, plain_scaler = module.deepspeed_load_checkpoint, module.Trainer._load_scaler

    @functools.wraps(plain)
    def load(engine: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        folder = Path(path)
        if not is_engine(engine) or any(folder.glob("global_step*")) or not (folder / "trainer_state.json").exists():
            plain(engine, path, *args, **kwargs)
            return
        from truezero.checkpoint import adapters, load
        from truezero.checkpoint.trainer_reader import TrainerCheckpoint
        from truezero.core.runtime import runtime

        described = adapters.describe(engine.module)
        options = load.Options(strict=True, optimizer=True, scheduler=True, module_only=False)
        with runtime.transaction(load.ACTIVITY):
            load.prepare(engine, options)
            load.load_from(engine, lambda: TrainerCheckpoint(folder, engine, described), options)

    @functools.wraps(plain_scaler)
    def load_scaler(trainer: Any, *args: Any, **kwargs: Any) -> None:
        if not is_engine(trainer.model_wrapped):  # An engine has taken the loss scale, and accelerate has no scaler.
            plain_scaler(trainer, *args, **kwargs)

    module.deepspeed_load_checkpoint, module.Trainer._load_scaler = load, load_scaler
