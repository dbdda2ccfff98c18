"""Partitions parameters while a model is being built.

Constructors run as they are, on whole tensors of their own dtype, so they draw the numbers of a plain build. A module's
parameters are partitioned once building has moved on to another module. Later writes, such as a parent's
initialisation of its children, gather on use.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, cast

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from truezero import torch_private
from truezero.config import ConfigSource, Settings, load_settings
from truezero.core.flat_param import FlatParam, FlatState
from truezero.core.gather_scheduler import GatherLimits, GatherScheduler
from truezero.core.runtime import info_of, runtime
from truezero.distributed.mesh import REPLICATE, SHARD
from truezero.distributed.mpu import check_data_parallel_group, check_mpu
from truezero.distributed.watchdog import describe_ranks
from truezero.errors import UsageError
from truezero.plan.placement import Placement, TierSpec, mesh_shape
from truezero.plan.shard_plan import CAST_DTYPES, FlatPlan, is_quantized, kept_in_fp32
from truezero.semantics.build import check_disk, open_context
from truezero.semantics.construction import building_on, watching_construction
from truezero.semantics.gather_on_use import GatherOnUse
from truezero.semantics.install import manage
from truezero.semantics.parts import parts_of
from truezero.semantics.quantized import follow_parts, split

_ACTIVITY = "building a model under zero.Init"
# The builders of the open `Init` blocks, and None for each block that suspends them.
_open_builders: "list[_Builder | None]" = []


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
        if enabled:
            ranks = runtime.connect().size
            check_mpu(mpu, ranks)
            check_data_parallel_group(data_parallel_group, ranks, "data_parallel_group")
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
                cast(_Builder, _open_builders[-1]).note_module(None, "", module)

    def __enter__(self) -> None:
        runtime.may_need_memory("building a model")
        nested = bool(_open_builders) and _open_builders[-1] is not None
        builder = _Builder(self._settings, self._offload, self._dtype) if self._enabled and not nested else None
        self._entered.append(builder)
        if builder:
            builder.watch()
            _open_builders.append(builder)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        if builder := self._entered.pop():
            _open_builders.remove(builder)
            builder.watching.close()
            if error is None:
                builder.finish()

    def of_quantized_weights(self) -> contextlib.AbstractContextManager[object]:
        """In place of this block: partition only quantised weights, each as a loader puts it into its module."""
        builder = _Builder(self._settings, self._offload, None)
        return register_module_parameter_registration_hook(builder.partition_quantized)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Whatever is built inside stays whole, also under an enclosing `Init`."""
    if _open_builders and _open_builders[-1]:
        _open_builders[-1].partition_waiting()
    _open_builders.append(None)
    try:
        yield
    finally:
        _open_builders.pop()


def partition_early(params: Iterable[object]) -> None:
    """Partition those of `params` that an enclosing `Init` has left whole so far."""
    if _open_builders and _open_builders[-1]:
        wanted = set(map(id, params))
        _open_builders[-1].partition_waiting(lambda param, module: id(param) in wanted)


class _Builder:
    """Does the work of the outermost `Init`. Each module gets a flat of its own, which `initialize` later regroups."""

    def __init__(self, settings: Settings, offload: Any, dtype: torch.dtype | None) -> None:
        ranks = runtime.connect().size
        runtime.set_timeout(settings.rank_timeout_seconds)
        with runtime.failing_together(_ACTIVITY):
            shape = mesh_shape(settings, ranks) if settings.zero.stage == 3 else {REPLICATE: 1, SHARD: ranks}
        self._tier, self._dtype = TierSpec.from_config(offload), dtype
        self._context = open_context(runtime.new_mesh(shape), [self._tier], GatherOnUse)
        self._scheduler = GatherScheduler(runtime.executor, GatherLimits())
        # Parameters that are still whole, each with its name and its module.
        self._waiting: dict[nn.Parameter, tuple[str, nn.Module]] = {}
        # Each with whether it keeps its dtype at the end.
        self._flats: list[tuple[weakref.ref[FlatParam], bool]] = []
        # Any of these may list weights to keep in fp32.
        self._parents: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.watching = contextlib.ExitStack()

    def watch(self) -> None:
        self.watching.enter_context(watching_construction(self._note_parameter, self.note_module))
        if (device := runtime.world.device).type != "cpu":
            self.watching.enter_context(building_on(device, lambda: _open_builders[-1:] == [self]))

    def _note_parameter(self, module: nn.Module, name: str, param: nn.Parameter | None) -> None:
        if _open_builders[-1] is self and param is not None:
            self._partition_finished(building=module)
            self._wait(module, name, param)
            self._parents.add(module)

    def note_module(self, parent: nn.Module | None, name: str, child: nn.Module | None) -> None:
        """A module that joins its parent is finished, and so is a copy."""
        if _open_builders[-1] is self and child is not None:
            self._parents.add(child if parent is None else parent)
            for module in child.modules():
                for key, param in module.named_parameters(recurse=False):
                    self._wait(module, key, param)
            self._partition_finished(building=parent)

    def _wait(self, module: nn.Module, name: str, param: nn.Parameter) -> None:
        lazy = isinstance(param, nn.UninitializedParameter)
        if not (info_of(param) or lazy or param.is_meta or is_quantized(param)):
            self._waiting.setdefault(param, (f"{type(module).__name__}.{name}", module))

    def _partition_finished(self, building: nn.Module | None) -> None:
        """While a module is `building`, its own parameters wait, and so do those that a constructor has an alias of."""
        self.partition_waiting(
            lambda param, module: module is not building and not torch_private.other_users_of_storage(param)
        )

    def partition_waiting(self, chosen: Callable[[nn.Parameter, nn.Module], bool] | None = None) -> None:
        groups: dict[tuple[nn.Module, torch.dtype], dict[str, nn.Parameter]] = {}
        for param, (name, module) in self._waiting.items():
            if chosen is None or chosen(param, module):
                group = groups.setdefault((module, param.dtype), {})
                # A constructor may have replaced a parameter under the same name, and still hold the first.
                group[name if name not in group else f"{name} ({len(group)})"] = param
        for (module, dtype), params in groups.items():
            for param in params.values():
                del self._waiting[param]
            self._check_alike(params)
            shapes = {name: param.shape for name, param in params.items()}
            plan = FlatPlan(type(module).__name__, self._placement(dtype), shapes)
            flat = manage(plan, list(params.values()), self._context, self._scheduler)
            self._flats.append((weakref.ref(flat), torch_private.keeps_running_statistics(module)))
            check_disk(self._context.storage)

    def partition_quantized(self, module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
        if weight is None or not is_quantized(weight) or weight.device != runtime.world.device or parts_of(weight):
            return
        parts = {f"{type(module).__name__}.{name}{path}": part for path, part in split(module, weight).items()}
        self._check_alike(parts)
        for part_name, part in parts.items():
            placement = dataclasses.replace(self._placement(part.dtype), packed=True)
            manage(FlatPlan(part_name, placement, {part_name: part.shape}), [part], self._context, self._scheduler)
        follow_parts(weight)
        check_disk(self._context.storage)

    def _placement(self, dtype: torch.dtype) -> Placement:
        return Placement(
            dtype=dtype,
            master_dtype=dtype,
            trainable=False,
            persistent=False,
            is_stage3=True,
            master_tier=self._tier,
            optimizer_tier=self._tier,
            cache_tier=self._tier,
            in_zero_init=True,
        )

    def _check_alike(self, params: dict[str, nn.Parameter]) -> None:
        mine = ", ".join(f"{name} ({param.dtype} {list(param.shape)})" for name, param in params.items())
        if len(set(everyone := runtime.all_gather_object(_ACTIVITY, mine))) > 1:
            raise UsageError(f"The ranks build different modules:{describe_ranks(everyone)}\nBuild the same on all.")

    def finish(self) -> None:
        self.partition_waiting()
        self._separate_fp32()
        flats = {flat: keeps_dtype for reference, keeps_dtype in self._flats if (flat := reference())}
        runtime.executor.synchronize(flats, _ACTIVITY)
        for flat, keeps_dtype in flats.items():
            if flat.state is not FlatState.FREED and not flat.is_unsharded:
                flat.drop_buffer()
                if self._dtype and flat.dtype in CAST_DTYPES and not keeps_dtype:
                    flat.cast(self._dtype)
            check_disk(self._context.storage)

    def _separate_fp32(self) -> None:
        """Give a flat of its own to each weight that `from_pretrained` would load in fp32."""
        inner = {child for parent in self._parents for child in parent.children()}
        roots = [module for module in self._parents if module not in inner]
        listed = (param for root in roots for param in kept_in_fp32(root, strict_only=self._dtype != torch.float16))
        infos = {info for param in listed if (info := info_of(param)) and info.flat.context is self._context}
        infos = {info for info in infos if info.flat.dtype in (torch.float16, torch.bfloat16, torch.float32)}
        runtime.executor.synchronize({info.flat for info in infos}, _ACTIVITY)
        for info in sorted(infos, key=lambda info: info.order):
            plan = FlatPlan(info.name, self._placement(torch.float32), {info.name: info.shape})
            flat = manage(plan, [info.param], self._context, self._scheduler)  # type: ignore[list-item]
            self._flats.append((weakref.ref(flat), True))
