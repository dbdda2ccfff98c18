"""Regional compilation. Each block's `forward` is compiled, so equal blocks share a graph, and gathering and reducing
happen between compiled regions, never inside one."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from truezero import log, torch_private
from truezero.core.runtime import runtime
from truezero.errors import UsageError
from truezero.sharding import hooks
from truezero.sharding.chain import Link, Order, breaks_graphs, links, own_method
from truezero.sharding.model import ShardedModel

_MODES_WITHOUT_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


class Region(Link):
    """The innermost link of a chain. It runs the method compiled, or eagerly if the compiler fails on it."""

    order = Order.COMPILED

    def __init__(self, name: str, eager: Callable[..., Any], unit: nn.Module | None, options: dict[str, Any]) -> None:
        self.name, self._unit = name, unit
        self.compiled: Callable[..., Any] | None = torch.compile(eager, **options)

    __call__ = torch_private.never_compiled(Link.__call__)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        # With sharded weights the compiler would fall back to eager, and a recomputation would draw other numbers.
        with hooks.running(self._unit):
            return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.compiled is not None:
            try:
                call = self.compiled
                for extension in runtime.each_extension():
                    call = extension.wrap_compiled(self.module, self.method, self.name, call)
                with torch_private.region_settings():
                    return call(*args, **kwargs)
            except Exception as error:
                if not torch_private.is_compiler_failure(error) or torch_private.in_backward():
                    raise
                reason = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
            # If the fault is the script's own, it surfaces here as it would without the compiler.
            result = self.inner(*args, **kwargs)
            self.compiled = None
            log.warn_once(f"{self.name} cannot be compiled, and runs eagerly: {reason}", any_rank=True)
            return result
        return self.inner(*args, **kwargs)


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
