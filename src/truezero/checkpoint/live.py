"""The running side of a checkpoint: what a model, an optimizer and a process hold that must be saved."""

import inspect
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from truezero.checkpoint.objects import Trusted
from truezero.checkpoint.series import SaveHistory
from truezero.core.flat_param import ParamInfo
from truezero.core.runtime import info_of, runtime
from truezero.data import DistributedLoader
from truezero.optim.sharded import ShardedOptimizer
from truezero.optim.wrapped import family
from truezero.plan.shard_plan import is_quantized
from truezero.sharding.model import ShardedModel


class Engine(Protocol):
    _sharded: ShardedModel
    _optimizer: ShardedOptimizer
    _save_history: SaveHistory
    global_samples: int
    lr_scheduler: Any
    training_dataloader: DistributedLoader | None

    def step(self) -> None: ...


@dataclass
class Entry:
    """One tensor of the model, under all of its names."""

    tensor: Tensor
    names: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def info(self) -> ParamInfo | None:
        return info_of(self.tensor)


def never_trained(param: Tensor) -> bool:
    """Whether a parameter is frozen and always was, so that `exclude_frozen_parameters` may leave it out."""
    return not param.requires_grad and not getattr(info_of(param), "was_trained", False)


def order_of(value: object) -> tuple[int, ...]:
    """Sorts weights alike on all ranks. A module's own order changes where a pass parametrizes it, as peft's may."""
    return info.order if (info := info_of(value)) else ()


def trusted_classes(optimizer: ShardedOptimizer) -> Trusted:
    return Trusted(family(optimizer.updater.optimizer).values(), optimizer.model.world.device)


class Inventory:
    """What the model's `state_dict()` names, found without gathering any weight."""

    def __init__(self, model: ShardedModel) -> None:
        module = model.module
        listed = nn.Module.state_dict(module, keep_vars=True)
        names: dict[int, list[str]] = {}
        for name, value in listed.items():
            names.setdefault(id(value), []).append(plain_name(name))
        # A parameter that a hook hides from `state_dict()` is still needed to resume.
        self.weights = [Entry(p, names.get(id(p), [plain_name(name)])) for name, p in module.named_parameters()]
        self.buffers = [Entry(buffer, names[id(buffer)]) for buffer in module.buffers() if id(buffer) in names]
        self.extra_state = {plain_name(name): value for name, value in listed.items() if _is_extra_state(name)}
        self.with_extra_state = {
            plain_name(f"{name}._extra_state".lstrip(".")): child
            for name, child in module.named_modules(remove_duplicate=False)
            if type(child).set_extra_state is not nn.Module.set_extra_state
        }
        # Quantised layers list their scales beside the packed weight. These can be compared, but not written to.
        known = {id(entry.tensor) for entry in self.weights + self.buffers}
        packed = tuple({entry.name.rpartition(".")[0] + "." for entry in self.weights if is_quantized(entry.tensor)})
        self.scales = [
            Entry(value, [plain_name(name)])
            for name, value in listed.items()
            if isinstance(value, Tensor) and id(value) not in known and plain_name(name).startswith(packed)
            if not _is_extra_state(name)
        ]


def plain_name(name: str) -> str:
    """The name without what `torch.compile` adds, so that compiled and eager models share their checkpoints."""
    return name.replace("_orig_mod.", "")


def _is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == "_extra_state"


def synchronize(model: ShardedModel, activity: str, value: Any = None, *, gradients: bool = False) -> list[Any]:
    """`ShardedModel.synchronize`, also for the weights that the model shares with another engine."""
    values = model.synchronize(activity, value, gradients=gradients)
    if borrowed := {info.flat for _, param in model.unmanaged_parameters() if (info := info_of(param))}:
        runtime.executor.synchronize(borrowed, activity)
    return values


def optimizer_kind(optimizer: torch.optim.Optimizer) -> str:
    """The class that does the maths. It is Adam for AdamW too, and for the CPU Adam that accelerate swaps in."""
    owners = inspect.unwrap(type(optimizer).step).__qualname__.split(".")[:-1]
    return owners[-1] if owners else type(optimizer).__name__


def without_functions(state: Any) -> Any:
    """A schedule's or group's state without its functions, which the script supplies again when it builds them."""
    return {key: value for key, value in state.items() if not callable(value)} if isinstance(state, dict) else state
