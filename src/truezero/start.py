"""`initialize`: from a model and a config to an engine."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from truezero.compat.accelerate_ranks import check_rank_count
from truezero.compat.clipping import watch_gradient_hooks, watch_torch_clipping
from truezero.compat.deepspeed.attributes import add_attributes
from truezero.compat.deepspeed.engine import DeepSpeedEngine
from truezero.compat.deepspeed.sequence_groups import open_group, resolve_sequence_size
from truezero.compat.deepspeed.sharded_optimizer import BY_STAGE
from truezero.compat.hf import trainer_preemption
from truezero.config import ConfigSource, Settings, load_settings, read_config
from truezero.config.auto import check_filled_in
from truezero.core.init_distributed import init_distributed
from truezero.core.runtime import runtime
from truezero.data import DistributedLoader
from truezero.errors import ConfigError, UsageError
from truezero.features.memory.budget import Budget
from truezero.features.memory.budget_hint import BudgetHint
from truezero.features.memory.gradient_dtype import GradientDtype
from truezero.features.memory.meter import SpeedProbe
from truezero.features.memory.offload import OffloadActivations
from truezero.features.memory.out_of_memory import OutOfMemoryNotes
from truezero.features.monitor import Monitor
from truezero.features.monitor.late_ranks import LateRanks
from truezero.features.monitor.profile import profilers
from truezero.features.monitor.progress import Progress, announce
from truezero.features.monitor.tokens import token_reports
from truezero.features.preemption import Preemption
from truezero.optim.build import build_optimizer, build_schedule
from truezero.optim.sharded import ShardedOptimizer
from truezero.sharding.model import ShardedModel
from truezero.transforms.apply import apply_long_sequences, check_applicable
from truezero.transforms.experts.setup import apply_expert_parallel, check_experts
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
        resolve_sequence_size(settings, ranks, mpu, mesh_param, trains=optimizer is not None)
        settings.batch(ranks)
        check_applicable(model, settings, trains=optimizer is not None)
        check_experts(model, settings, ranks, trains=optimizer is not None)
        lr_scheduler = _schedule(lr_scheduler, optimizer, settings)
    runtime.set_timeout(settings.rank_timeout_seconds)
    open_group(settings, mpu)

    runtime.may_need_memory("initializing an engine")
    apply_zero_leaf_module_config(model, settings.zero.leaf_module)
    with suspended():
        sharded = ShardedModel(model, settings, trains=optimizer is not None)
        sharded_optimizer = BY_STAGE[settings.zero.stage](sharded, optimizer)
        engine = DeepSpeedEngine(sharded, sharded_optimizer, raw)
        engine.lr_scheduler = lr_scheduler
        vars(engine).update(_mpu=mpu, _collate_fn=collate_fn)  # Never as submodules.
        if optimizer is not None:
            watch_gradient_hooks(sharded)
        _add_features(engine)
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return engine, engine.optimizer, engine.training_dataloader, lr_scheduler


def _add_features(engine: DeepSpeedEngine) -> None:
    """Every feature, in the order in which their hooks run. A new one gets its line here."""
    sharded, optimizer, settings = engine._sharded, engine._optimizer, engine.settings
    trains = optimizer.optimizer is not None
    has_budget = trains and settings.truezero.memory_budget is not None

    # Transforms change how the model computes. Whichever is set up first adds `Proof`, which checks them all.
    # The second line stands for chunks, tiles, compact tokens, sequence slices and balanced rows, in that order.
    apply_expert_parallel(sharded)
    tiles = apply_long_sequences(sharded, adjustable=has_budget)

    # Memory and traffic.
    if trains:
        sharded.extend(GradientDtype(sharded, probe := SpeedProbe(sharded)))
        sharded.extend(Budget(sharded, optimizer.updater.state, tiles, probe) if has_budget else BudgetHint(sharded))
    offloads = settings.truezero.offload_activations or settings.activation_checkpointing.cpu_checkpointing
    if offloads or (has_budget and tiles):
        sharded.extend(OffloadActivations(sharded, tiles))
    if trains and sharded.world.device.type != "cpu":
        sharded.extend(OutOfMemoryNotes(sharded))

    # A step is reported before preemption may end the run.
    with runtime.failing_together("opening the monitor"):
        engine.monitor = Monitor(settings, sharded.world.rank)
    if engine.monitor.is_ever_due:
        sharded.extend(Progress(sharded, optimizer, engine.monitor))
    announce(sharded, optimizer)
    for report in [*token_reports(sharded), *profilers(sharded)] if trains else ():
        sharded.extend(report)
    if trains and sharded.world.size > 1:
        sharded.extend(LateRanks(sharded.world))
    if trains and (trainer := trainer_preemption.calling_trainer()):
        trainer_preemption.attach(trainer, sharded)
    elif trains and settings.checkpoint.preemption_dir is not None:
        sharded.extend(Preemption(engine))

    # Last, so that it sees the model as it trains, and is nearest to the update.
    if trains and settings.audit.enabled:
        from truezero.features.audit.auditor import Auditor  # Not loaded while it is off.

        sharded.extend(Auditor(optimizer, scheduled=engine.lr_scheduler is not None))

    for extension in runtime.each_extension():
        extension.engine_started(sharded.module)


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
