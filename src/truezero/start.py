"""`initialize`: from a model and a config to an engine."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from truezero import recompute
from truezero.compat import trainer_preemption
from truezero.compat.accelerate_ranks import check_rank_count
from truezero.compat.attributes import add_attributes
from truezero.compat.clipping import watch_gradient_hooks, watch_torch_clipping
from truezero.compat.engine import DeepSpeedEngine
from truezero.compat.sequence_groups import open_group, settle_sequence_size
from truezero.compat.sharded_optimizer import BY_STAGE
from truezero.config import ConfigSource, Settings, load_settings, read_config
from truezero.config.auto import check_filled_in
from truezero.data import DistributedLoader
from truezero.errors import ConfigError, UsageError
from truezero.estimator.room import room_for_activations
from truezero.execution.init_distributed import init_distributed
from truezero.execution.runtime import runtime
from truezero.optim.build import build_optimizer, build_schedule
from truezero.optim.sharded import ShardedOptimizer
from truezero.parallel.apply import apply_long_sequences, check_applicable
from truezero.parallel.experts.setup import check_experts, spread_experts
from truezero.preemption import Preemption
from truezero.progress import announce
from truezero.sharding.model import ShardedModel
from truezero.tuning.tuner import Tuner
from truezero.utils.leaves import apply_zero_leaf_module_config
from truezero.zero.init import suspended

__all__ = ["initialize"]


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[..., Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[..., Any] | None = None,
    config: ConfigSource | None = None,
    mesh_param: Any = None,
    config_params: ConfigSource | None = None,
) -> tuple[DeepSpeedEngine, ShardedOptimizer | None, DistributedLoader | None, Any]:
    """Shard `model` in place, starting from rank 0's weights. All ranks call this.

    Returns the engine, the optimizer, the loader of `training_data` and the schedule; each but the first may be None.
    An optimizer or a schedule given here wins over the config's. Either may be a function that builds it.
    """
    add_attributes()
    watch_torch_clipping()
    init_distributed(distributed_port=distributed_port)
    ranks = runtime.connect().size
    with runtime.failing_together("initializing an engine"):
        check_rank_count(ranks)
        model = _checked_model(model)
        raw = read_config(_config_source(args, config, config_params))
        settings = load_settings(raw)
        own_optimizer = optimizer is not None
        optimizer = _optimizer(optimizer, model, model_parameters, settings)
        if optimizer is not None:
            check_filled_in(raw, settings, own_optimizer=own_optimizer, own_schedule=lr_scheduler is not None)
        settle_sequence_size(settings, ranks, mpu, mesh_param, trains=optimizer is not None)
        settings.batch(ranks)
        check_applicable(model, settings, trains=optimizer is not None)
        check_experts(model, settings, ranks, trains=optimizer is not None)
        lr_scheduler = _schedule(lr_scheduler, optimizer, settings)
    runtime.set_timeout(settings.rank_timeout_seconds)
    open_group(settings, mpu)
    if settings.activation_checkpointing.cpu_checkpointing:
        recompute.configure(checkpoint_in_cpu=True)

    runtime.may_need_memory("initializing an engine")
    apply_zero_leaf_module_config(model, settings.zero.leaf_module)
    with suspended():
        sharded = ShardedModel(model, settings, trains=optimizer is not None)
        sharded_optimizer = BY_STAGE[settings.zero.stage](sharded, optimizer)
        with runtime.failing_together("initializing an engine"):
            engine = DeepSpeedEngine(sharded, sharded_optimizer, raw)
        spread_experts(sharded)
        room = room_for_activations(sharded) if settings.truezero.memory_budget and optimizer is not None else None
        split = apply_long_sequences(sharded, room)
    engine.lr_scheduler = lr_scheduler
    vars(engine).update(_mpu=mpu, _collate_fn=collate_fn)  # Never as submodules.
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    if budget := runtime.budget():
        budget.watch_other(model)
    if optimizer is not None:
        watch_gradient_hooks(sharded)
        _prepare_for_preemption(engine, sharded)
        sharded_optimizer.tuner = Tuner(sharded, sharded_optimizer.updater.state)
    announce(sharded, sharded_optimizer)
    if settings.audit.enabled and optimizer is not None:
        from truezero.audit.auditor import Auditor  # Not loaded while it is off.

        auditor = Auditor(sharded, split, scheduled=lr_scheduler is not None)
        engine._before_forward, sharded_optimizer.around_update = auditor.before_forward, auditor.updating
    return engine, engine.optimizer, engine.training_dataloader, lr_scheduler


def _prepare_for_preemption(engine: DeepSpeedEngine, sharded: ShardedModel) -> None:
    if trainer := trainer_preemption.calling_trainer():
        trainer_preemption.attach(trainer, sharded)
    elif sharded.settings.checkpoint.preemption_dir is not None:
        engine._preemption = Preemption(sharded.settings)
        sharded.on_close(engine._preemption.close)


def _checked_model(model: Any) -> nn.Module:
    if isinstance(model, DeepSpeedEngine):
        return model.module
    if not isinstance(model, nn.Module):
        raise UsageError(f"initialize() needs model= to be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise UsageError("The model is wrapped in DistributedDataParallel. Pass the plain model to initialize().")
    return model


def _config_source(args: Any, config: ConfigSource | None, config_params: ConfigSource | None) -> ConfigSource:
    given = {"config": config, "config_params": config_params}
    given |= {f"args.{name}": getattr(args, name, None) for name in ("deepspeed_config", "deepscale_config")}
    sources = {name: source for name, source in given.items() if source is not None}
    if not sources:
        raise ConfigError("initialize() needs a config: pass config= as a dict or a path, or --deepspeed_config.")
    first, *others = sources.values()
    if any(other != first for other in others):
        raise ConfigError(f"initialize() got different configs, from {' and '.join(sources)}. Give only one.")
    return first


def _optimizer(given: Any, model: nn.Module, params: Iterable[Any] | None, settings: Settings) -> Optimizer | None:
    optimizer = given.optimizer if isinstance(given, ShardedOptimizer) else given
    if not isinstance(optimizer, Optimizer):
        params = [param for param in model.parameters() if param.requires_grad] if params is None else list(params)
        if callable(optimizer):
            optimizer = optimizer(params)
        elif optimizer is None and settings.optimizer and params:
            names = {param: name for name, param in model.named_parameters()}
            optimizer = build_optimizer(settings.optimizer, params, names)
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise UsageError(f"The optimizer is a {type(optimizer).__name__}. Pass a torch.optim.Optimizer.")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UsageError("LBFGS works on all parameters at once and cannot be sharded. Choose another optimizer.")
    return optimizer


def _schedule(given: Any, optimizer: Optimizer | None, settings: Settings) -> Any:
    if given is not None:
        return given if hasattr(given, "step") or not callable(given) else given(optimizer)
    return build_schedule(settings.scheduler, optimizer) if settings.scheduler and optimizer is not None else None
