"""Tells the audit when a module is called, in a way that changes no compiled graph.

Module hooks would change the graphs: the compiler traces and guards on them, so blocks would stop sharing one.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from truezero import torch_private
from truezero.features.audit import replay
from truezero.sharding.chain import links, own_method
from truezero.transforms.base.transform import is_proving
from truezero.transforms.compile import Region

Ending = Callable[[Any], None]
# Gets a call's arguments, and returns the callbacks that get its result. They are skipped if the module raises.
OnCall = Callable[["Probe", tuple[Any, ...], dict[str, Any]], list[Ending]]
# The modules that are running, outermost first.
running: list["Probe"] = []


class Probe:
    def __init__(self, module: nn.Module, name: str, on_call: OnCall) -> None:
        self.module, self.name, self._on_call = module, name, on_call
        self.replaced = torch_private.calls_through(module)
        self.call = self.replaced or torch_private.uncompiled_call(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or replay.under_way():
            return self.call(*args, **kwargs)
        depth = len(running)
        try:
            endings = self._begin(args, kwargs)
            result = self.call(*args, **kwargs)
            self._end(endings, result)
            return result
        finally:
            del running[depth:]

    @torch_private.never_compiled
    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Ending]:
        running.append(self)
        return self._on_call(self, args, kwargs)

    @torch_private.never_compiled
    def _end(self, endings: list[Ending], result: Any) -> None:
        for ending in endings:
            ending(result)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the module is not audited.


class Probes:
    """Attaches a `Probe` to each module of one model, down to the compiled modules but not inside them."""

    def __init__(self, model: nn.Module, on_call: OnCall) -> None:
        for function in (Probe.__call__, replay.under_way, is_proving):
            torch_private.transparent(function)
        self._model, self._on_call = model, on_call
        self._attached: dict[nn.Module, Probe] = {}

    def refresh(self) -> None:
        """Attach and detach probes to match the model, since a script may compile or add modules at any time."""
        wanted = dict(reversed(list(self._walk(self._model, ""))))
        for module, probe in list(self._attached.items()):
            if module not in wanted or torch_private.calls_through(module) is not probe:
                self._detach(module)
        for module, name in wanted.items():
            if not isinstance(torch_private.calls_through(module), Probe):
                self._attached[module] = Probe(module, name.removesuffix(".") or "model", self._on_call)
                torch_private.route_calls(module, self._attached[module])

    def close(self) -> None:
        for module in list(self._attached):
            self._detach(module)

    def _detach(self, module: nn.Module) -> None:
        probe = self._attached.pop(module)
        if torch_private.calls_through(module) is probe:
            torch_private.route_calls(module, probe.replaced)

    def _walk(self, module: nn.Module, path: str) -> Iterator[tuple[nn.Module, str]]:
        yield module, path
        if not any(isinstance(link, Region) for link in links(module)) and compiled_entry(module) is None:
            for name, child in module.named_children():
                yield from self._walk(child, f"{path}{name}.")


def compiled_entry(module: nn.Module) -> Callable[..., Any] | None:
    """The module's call or its `forward`, if the script passed it to `torch.compile`. Otherwise None."""
    through = torch_private.calls_through(module)
    entries = (through.replaced if isinstance(through, Probe) else through, own_method(module))
    return next((entry for entry in entries if entry and torch_private.compiled_from(entry)), None)
