"""Hands the engine what the script has given to transformers' Trainer: optimizer, schedule and `max_grad_norm`.

For DeepSpeed, Trainer discards the first two, and passes the third on only if the config has a key for it.
"""

import functools
import math
import sys
from typing import Any

from truezero import log
from truezero.compat import alias
from truezero.compat.hf.accelerate_steps import TRAINER

# Trainer's defaults, and the schedules that a script names to leave the rate to the config.
_DEFERRING = ("adamw_torch", "adamw_torch_fused", "linear", "constant", "constant_with_warmup")
_BLOCKS = "_truezero_blocks_for_training"


def adapt_trainer(module: Any) -> None:
    """Patch `transformers.trainer` to pass the script's optimizer, schedule and clipping on to the engine."""
    integration = sys.modules["transformers.integrations.deepspeed"]
    plain_init, plain_choice = integration.deepspeed_init, integration.deepspeed_optim_sched

    plain_train = module.Trainer.train

    @functools.wraps(plain_train)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if alias.is_engine(getattr(trainer, "model_wrapped", None)) and not trainer.model_init:
            # accelerate would destroy the engine with the optimizer's state, and Trainer would make no new one.
            trainer.accelerator.deepspeed_engine_wrapped, trainer.model_wrapped = None, trainer.model
        return plain_train(trainer, *args, **kwargs)

    @functools.wraps(plain_init)
    def deepspeed_init(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        # `plain_init` clears `trainer.optimizer`, so keep it on the callback handler. Trainer's constructor has put
        # its optimizer there too, which covers the call during which truezero is first imported.
        trainer.callback_handler.optimizer = trainer.optimizer
        if alias.is_in_use():
            _allow_training_later(trainer, is_evaluating=bool(kwargs.get("inference")))
        return plain_init(trainer, *args, **kwargs)

    @functools.wraps(plain_choice)
    def deepspeed_optim_sched(trainer: Any, hf_deepspeed_config: Any, *args: Any, **kwargs: Any) -> Any:
        if not alias.is_in_use():
            return plain_choice(trainer, hf_deepspeed_config, *args, **kwargs)
        optimizer, schedule = trainer.callback_handler.optimizer, trainer.lr_scheduler
        config = hf_deepspeed_config.config
        limit = max(trainer.args.max_grad_norm or 0, 0)
        config["gradient_clipping"] = limit if limit < math.inf else 0
        vars(trainer.accelerator)[TRAINER] = trainer
        if _is_accelerates(optimizer):  # A second `train` goes on with it, as under DDP.
            optimizer = optimizer.optimizer.optimizer
            config.pop("optimizer", None)
        if _is_accelerates(schedule):
            schedule = trainer.lr_scheduler = None
        is_given = optimizer is not None or getattr(trainer, "optimizer_cls_and_kwargs", None)
        if is_given or _contradicts(trainer.args.optim, config.get("optimizer")):
            _overrule(config, "optimizer")
        if schedule is not None or _contradicts(trainer.args.lr_scheduler_type, config.get("scheduler")):
            _overrule(config, "scheduler")
        trainer.optimizer = optimizer
        chosen, own_schedule = plain_choice(trainer, hf_deepspeed_config, *args, **kwargs)
        return chosen, own_schedule if schedule is None else schedule

    module.Trainer.train = train
    module.deepspeed_init = integration.deepspeed_init = deepspeed_init  # type: ignore[attr-defined]
    integration.deepspeed_optim_sched = deepspeed_optim_sched  # type: ignore[attr-defined]


def _allow_training_later(trainer: Any, *, is_evaluating: bool) -> None:
    """To evaluate, transformers deletes the optimizer block and sets the schedule's steps to 0. Hide both meanwhile."""
    plugin = trainer.accelerator.state.deepspeed_plugin
    config = plugin.hf_ds_config.config
    if not is_evaluating:
        config.update(vars(plugin).pop(_BLOCKS, {}))
        return
    blocks = {name: config.pop(name) for name in ("optimizer", "scheduler") if name in config}
    vars(plugin).setdefault(_BLOCKS, blocks)
    if trainer.train_dataset is not None:
        from truezero.sharding.model import ShardedModel

        ShardedModel.to_be_trained.add(trainer.model)


def _is_accelerates(thing: Any) -> bool:
    return type(thing).__module__ == "accelerate.utils.deepspeed"


def _contradicts(choice: Any, block: dict[str, Any] | None) -> bool:
    """Whether Trainer's `optim` or `lr_scheduler_type` asks for something that the config's `block` is not."""
    if not block:
        return False
    name = getattr(choice, "value", choice)
    return name not in _DEFERRING and name not in str(block.get("type")).lower()


def _overrule(config: dict[str, Any], block: str) -> None:
    if config.pop(block, None):
        log.warn(f"The script has given Trainer its own {block}, which replaces the config's `{block}` block.")
