"""Partitions parameters while a model is being built.

Constructors run as they are, on whole tensors of their own dtype, so they draw the numbers of a plain build. A module's
parameters are partitioned once building has moved on to another module. Later writes, such as a parent's
initialisation of its children, gather on use.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from truezero import torch_private
from truezero.config import ConfigSource, Settings, load_settings
from truezero.errors import ConfigError, UsageError
from truezero.sharding import accessors, edits
from truezero.sharding.build import build_flat
from truezero.sharding.flat import Flat
from truezero.sharding.gatherer import Gatherer, Limits
from truezero.sharding.placement import Placement, offload_place, shard_count
from truezero.sharding.registry import slot_of
from truezero.sharding.units import CAST_DTYPES, is_quantized
from truezero.transport.watch import describe_ranks
from truezero.transport.world import get_world

_DOING = "building a model under zero.Init"
_building: list["_Builder | None"] = []


class Init(contextlib.ContextDecorator):
    """A context or decorator under which a rank holds only its share of a model. All ranks build the same modules.

    Where ranks draw different values, rank 0's count. At the end the parameters take `dtype`, or the config's.
    With `module`, that finished module is partitioned at once.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: Any = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: ConfigSource | None = None,
        config: ConfigSource | None = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
        **tuning: Any,
    ) -> None:
        if mpu is not None or data_parallel_group not in (None, torch.distributed.group.WORLD):
            raise ConfigError("truezero shards over all ranks. Leave out mpu and data_parallel_group.")
        source = config_dict_or_path if config_dict_or_path is not None else config
        self._settings = load_settings(source) if enabled and source is not None else Settings()
        self._dtype = dtype or (None if source is None else self._settings.dtype)
        # `initialize` regroups the shards, and torch never gives pinned memory back.
        self._offload = self._settings.zero.offload_param.model_copy(update={"pin_memory": False})
        if remote_device == "cpu" and self._offload.device == "none":
            self._offload = self._offload.model_copy(update={"device": "cpu"})
        self._enabled = enabled
        self._entered: list[_Builder | None] = []
        if module is not None and enabled:
            with self:
                assert _building[-1] is not None
                _building[-1].note_module(None, "", module)

    def __enter__(self) -> None:
        nested = bool(_building) and _building[-1] is not None
        builder = _Builder(self._settings, self._offload, self._dtype) if self._enabled and not nested else None
        self._entered.append(builder)
        if builder:
            _building.append(builder)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        if builder := self._entered.pop():
            _building.remove(builder)
            builder.stop()
            if error is None:
                builder.finish()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Whatever is built inside stays whole, also under an enclosing `Init`."""
    if _building and _building[-1]:
        _building[-1].partition_waiting()
    _building.append(None)
    try:
        yield
    finally:
        _building.pop()


def partition_early(params: Iterable[object]) -> None:
    """Partition those of `params` that an enclosing `Init` has left whole so far."""
    if _building and _building[-1]:
        wanted = set(map(id, params))
        _building[-1].partition_waiting(lambda param, module: id(param) in wanted)


class _Builder:
    def __init__(self, settings: Settings, offload: Any, dtype: torch.dtype | None) -> None:
        world = get_world()
        accessors.install()
        world.set_timeout(settings.rank_timeout_seconds)
        with world.failing_together(_DOING):
            shards = shard_count(settings, world.size) if settings.zero.stage == 3 else world.size
            place = offload_place(offload, world.device)
        self._placement = Placement(world, world.group("gather", shards), True, place, place, founding=True)
        self._gatherer = Gatherer(world.agreement, Limits())
        self._dtype = dtype
        # Whole parameters, each with its name, its module and whether that module keeps its dtype.
        self._waiting: dict[nn.Parameter, tuple[str, nn.Module]] = {}
        self._flats: list[tuple[weakref.ref[Flat], bool]] = []
        self._hooks = [
            register_module_parameter_registration_hook(self._note_parameter),
            register_module_module_registration_hook(self.note_module),
        ]
        self._set_state = nn.Module.__setstate__

        # `deepcopy` and unpickling call no hooks, and a list of copied layers would be whole until it joins a parent.
        def note_copy(module: nn.Module, state: Any) -> None:
            self._set_state(module, state)
            self.note_module(None, "", module)

        nn.Module.__setstate__ = note_copy  # type: ignore[assignment, method-assign]

    def stop(self) -> None:
        nn.Module.__setstate__ = self._set_state  # type: ignore[method-assign]
        for hook in self._hooks:
            hook.remove()

    def _note_parameter(self, module: nn.Module, name: str, param: nn.Parameter | None) -> None:
        if _building[-1] is self and param is not None:
            self._partition_finished(building=module)
            self._wait(module, name, param)

    def note_module(self, parent: nn.Module | None, name: str, child: nn.Module | None) -> None:
        """A module that joins its parent is finished, and so is a copy."""
        if _building[-1] is self and child is not None:
            for module in child.modules():
                for key, param in module.named_parameters(recurse=False):
                    self._wait(module, key, param)
            self._partition_finished(building=parent)

    def _wait(self, module: nn.Module, name: str, param: nn.Parameter) -> None:
        lazy = isinstance(param, nn.UninitializedParameter)
        if not (slot_of(param) or lazy or param.is_meta or is_quantized(param)):
            self._waiting.setdefault(param, (f"{type(module).__name__}.{name}", module))

    def _partition_finished(self, building: nn.Module | None) -> None:
        """While a module is `building`, its own parameters wait, and so do those that a constructor has an alias of."""
        self.partition_waiting(
            lambda param, module: module is not building and not torch_private.other_users_of_storage(param)
        )

    def partition_waiting(self, chosen: Callable[[nn.Parameter, nn.Module], bool] | None = None) -> None:
        flats: dict[tuple[nn.Module, torch.dtype], list[tuple[str, nn.Parameter]]] = {}
        for param, (name, module) in self._waiting.items():
            if chosen is None or chosen(param, module):
                flats.setdefault((module, param.dtype), []).append((name, param))
        for (module, dtype), params in flats.items():
            for _, param in params:
                del self._waiting[param]
            self._check_alike(params)
            flat = build_flat(type(module).__name__, params, dtype, dtype, self._placement, self._gatherer)
            self._flats.append((weakref.ref(flat), torch_private.keeps_running_statistics(module)))
            self._placement.check_room()

    def _check_alike(self, params: list[tuple[str, nn.Parameter]]) -> None:
        mine = ", ".join(f"{name} ({param.dtype} {list(param.shape)})" for name, param in params)
        if len(set(everyone := get_world().exchange(_DOING, mine))) > 1:
            raise UsageError(f"The ranks build different modules:{describe_ranks(everyone)}\nBuild the same on all.")

    def finish(self) -> None:
        self.partition_waiting()
        flats = {flat: keeps_dtype for reference, keeps_dtype in self._flats if (flat := reference())}
        edits.synchronize(flats, _DOING)
        for flat, keeps_dtype in flats.items():
            if not flat.holds:
                self._gatherer.drop(flat)
                if self._dtype and flat.dtype in CAST_DTYPES and not keeps_dtype:
                    flat.compute_in(self._dtype)
            self._placement.check_room()
