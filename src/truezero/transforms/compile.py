"""Regional compilation. Each block's `forward` is compiled, so equal blocks share a graph, and gathering and reducing
happen between compiled regions, never inside one."""

import collections
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from truezero import log, torch_private
from truezero.core.runtime import runtime
from truezero.errors import UsageError
from truezero.sharding import hooks
from truezero.sharding.chain import Link, Order, breaks_graphs, links, own_method
from truezero.sharding.model import ShardedModel
from truezero.transforms.base.script_hooks import has_inner_hooks
from truezero.transforms.eager_checkpoint import EagerCheckpoint

_MODES_WITHOUT_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


class _Change(NamedTuple):
    """A switch between eager and compiled runs, with autograd's node numbers at the calls before and after it."""

    before: int
    after: int
    was_eager: bool


class _Modes:
    """Says when a region must run eagerly, and has backward recompute in the mode that its forward pass used.

    It must once the compiler has failed on it. A block also must under a global hook, which Dynamo has no guard for, or
    under one that came after compilation: that may be gone by backward, when another graph would save other tensors.
    """

    def __init__(self) -> None:
        self._is_eager = self._has_run_without_hooks = self.has_failed = False
        self._last_calls = 0, 0
        self._changes: collections.deque[_Change] = collections.deque(maxlen=64)

    def need_eager(self, block: nn.Module | None) -> bool:
        if torch_private.in_backward():
            # A reentrant checkpoint makes its node before the call that it repeats, and other nodes come after theirs.
            is_reentrant = torch_private.in_reentrant_checkpoint()
            for change in self._changes:
                if torch_private.is_in_node_before(change.before if is_reentrant else change.after):
                    return change.was_eager
            return self._is_eager
        self._last_calls = self._last_calls[1], torch_private.next_node_number()
        self._switch(self.has_failed or (block is not None and self._has_late_hooks(block)))
        return self._is_eager

    def fail(self) -> None:
        """The compiler has failed on the last call, which runs eagerly instead."""
        self.has_failed = True
        self._switch(True)

    def _has_late_hooks(self, block: nn.Module) -> bool:
        has_hooks = has_inner_hooks(block)
        self._has_run_without_hooks |= not has_hooks
        return any(torch_private.global_module_hooks()) or (has_hooks and self._has_run_without_hooks)

    def _switch(self, is_eager: bool) -> None:
        if is_eager != self._is_eager:
            self._changes.append(_Change(*self._last_calls, self._is_eager))
            self._is_eager = is_eager


class Region(Link):
    """The innermost link of a chain. It runs the method compiled, or eagerly if the compiler fails on it."""

    order = Order.COMPILED
    # The regions that have needed a graph of their own, as each block does that writes to a cache at its index.
    _with_graphs: ClassVar[weakref.WeakSet["Region"]] = weakref.WeakSet()

    def __init__(self, name: str, eager: Callable[..., Any], unit: nn.Module | None, options: dict[str, Any]) -> None:
        self.name, self._unit, self._modes = name, unit, _Modes()
        self._compiled: Callable[..., Any] = torch.compile(eager, **options)

    @property
    def compiled(self) -> Callable[..., Any] | None:
        return None if self._modes.has_failed else self._compiled

    __call__ = torch_private.never_compiled(Link.__call__)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        # With sharded weights the compiler would fall back to eager, and a recomputation would draw other numbers.
        with hooks.running(self._unit):
            if checkpoint := EagerCheckpoint.inside_forward(self.module):
                with checkpoint.around(self._run):
                    return self.inner(*args, **kwargs)
            return self._run(*args, **kwargs)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        has_cache = any(hasattr(type(value), "get_seq_length") for value in (*args, *kwargs.values()))
        if has_cache and not torch.is_grad_enabled():  # Generation would compile each block for each kind of call.
            return self.inner(*args, **kwargs)
        if self._modes.need_eager(None if self._unit is None else self.module):
            if not self._modes.has_failed:
                log.warn_once("Compiled blocks run eagerly while they have a new hook inside, or a global one.")
            return self.inner(*args, **kwargs)
        try:
            return self._run_compiled(self._compiled, args, kwargs, has_cache=has_cache)
        except Exception as error:
            if not torch_private.is_compiler_failure(error) or torch_private.in_backward():
                raise
            reason = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        # If the fault is the script's own, it surfaces here as it would without the compiler.
        result = self.inner(*args, **kwargs)
        self._modes.fail()
        log.warn_once(f"{self.name} cannot be compiled, and runs eagerly: {reason}", any_rank=True)
        return result

    def _run_compiled(
        self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, has_cache: bool
    ) -> Any:
        for extension in runtime.each_extension():
            call = extension.wrap_compiled(self.module, self.method, self.name, call)
        graphs_before, refusals_before = torch_private.compilations()
        with torch_private.region_settings(sharers=1 + len(self._with_graphs)):
            result = call(*args, **kwargs)
        graphs, refusals = torch_private.compilations()
        if refusals > refusals_before:
            log.warn_once(
                f"{self.name} has reached Dynamo's recompile_limit, so it and the blocks like it run eagerly on any "
                "new kind of input. TORCH_LOGS=recompiles shows what keeps changing.",
                any_rank=True,
            )
        elif graphs > graphs_before:
            self._with_graphs.add(self)
            if has_cache:
                log.warn_once("Each block that writes to a cache is compiled anew. To train, pass use_cache=False.")
        return result


def compile_regions(model: ShardedModel, options: dict[str, Any]) -> list[Region]:
    """The units with no unit inside them, and the loss function, where the model keeps it as transformers does."""
    if model.world.device.type != "cpu":
        _refuse_cuda_graphs(options)
    regions = []

    def add(name: str, module: nn.Module, method: str, unit: nn.Module | None) -> None:
        for earlier in links(module, method):
            if isinstance(earlier, Region):
                earlier.remove()
        regions.append(Region(name, own_method(module, method), unit, options))
        regions[-1].install(None, module, method)

    for module, unit in model.units.items():
        for path, part in () if unit.has_children else _unbroken_parts(unit.name, module):
            add(path, part, "forward", module)
    for module in model.module.modules():
        if isinstance(getattr(type(module), "loss_function", None), property) and getattr(module, "loss_type", None):
            add("the loss", module, "loss_function", None)
    return regions


def _unbroken_parts(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The largest parts without expert parallelism. A graph break makes a whole checkpoint run eagerly."""
    if not any(map(breaks_graphs, module.modules())):
        yield path, module
    elif not breaks_graphs(module):
        for name, child in module.named_children():
            if next(child.parameters(), None) is not None:
                yield from _unbroken_parts(f"{path}.{name}", child)


def _refuse_cuda_graphs(options: dict[str, Any]) -> None:
    """A replay would overwrite one block's output before the next reads it, and gathered weights move in memory."""
    mode, given = options.get("mode"), options.get("options") or {}
    if mode in _MODES_WITHOUT_GRAPHS:
        asked, fix = f'mode="{mode}"', f'Use mode="{_MODES_WITHOUT_GRAPHS[mode]}"'
    elif options["backend"] == "cudagraphs":
        asked, fix = 'backend="cudagraphs"', 'Use backend="inductor"'
    elif given.get("triton.cudagraphs", os.environ.get("TORCHINDUCTOR_CUDAGRAPHS") == "1"):
        asked, fix = "triton.cudagraphs (or TORCHINDUCTOR_CUDAGRAPHS)", "Turn it off"
    else:
        return
    raise UsageError(f"engine.compile() cannot use CUDA graphs, which {asked} asks for. {fix}.")
