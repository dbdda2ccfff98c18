"""One audited step: installs the checks, forwards module calls to them, and removes them afterwards."""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn

from truezero import torch_private
from truezero.config import Settings
from truezero.core.flat_param import ParamInfo
from truezero.core.runtime import info_of
from truezero.core.step_state import StepState
from truezero.distributed.mesh import Mesh
from truezero.features.audit import probes, replay
from truezero.features.audit.compilation import IN_A_TRANSFORM, CompilationCheck, CompilationHistory, CompiledCall
from truezero.features.audit.findings import Tally
from truezero.features.audit.gradients import GradientCheck
from truezero.features.audit.learning import LearningCheck
from truezero.features.audit.recomputation import recomputations
from truezero.features.audit.weights import WeightCheck
from truezero.semantics.parts import parts_of
from truezero.sharding.chain import links_in

# A replay holds a module's weights and two sets of gradients, which only a unit is sure to have room for.
_LARGEST_OF_SEVERAL_UNITS = 2 * 10**8
_OUTSIDE = "compiled code outside the model's blocks"


class AuditedStep:
    def __init__(
        self,
        units: Collection[nn.Module],
        infos: Sequence[ParamInfo],
        settings: Settings,
        mesh: Mesh,
        step_state: StepState,
        history: CompilationHistory,
    ) -> None:
        """The first of the `units` is the model."""
        world, self._model, blocks = mesh.world, next(iter(units)), set(units)
        self._above_units = {each for each in self._model.modules() if len(blocks.intersection(each.modules())) > 1}
        self.tally, own = Tally(), set(infos)
        self.weights = WeightCheck(infos, world, self.tally)
        self.gradients = GradientCheck(infos, settings, mesh, step_state, self.tally)
        self.learning = LearningCheck(self._model, infos, mesh, self.tally)
        named = self._model.named_parameters()
        unmanaged = (name for name, param in named if own.isdisjoint(map(info_of, parts_of(param).values())))
        self.tally.skip("weights", "quantised, or another engine's", unmanaged)
        self._compilation = CompilationCheck(history, self.tally)
        self._history = history
        self._probes = probes.Probes(self._model, self._module_called)
        self._modules: set[nn.Module] = set()
        # The modules in which compiled code has turned up in the middle of a call.
        self._met_late: set[str] = set()
        # How many compiled calls that will be compared are running.
        self._comparing = 0
        self._cleanup = contextlib.ExitStack()
        recomputations.start(self._model, self.tally)
        recomputations.on_compiled_code.append(self._met_compiled_code)
        self._cleanup.callback(recomputations.on_compiled_code.remove, self._met_compiled_code)
        self._cleanup.callback(recomputations.stop, self.tally)
        self._cleanup.callback(self.gradients.close)
        self._cleanup.callback(self._probes.close)
        self.refresh()

    def close(self) -> None:
        self._cleanup.close()

    def refresh(self) -> None:
        self._probes.refresh()
        self._modules = set(self._model.modules())

    def conclude_passes(self) -> None:
        """Add the recomputations to the tally, and the compiled code that nothing was compared with."""
        recomputations.conclude(self.tally)
        for name in self._met_late:
            if not self._compilation.has_seen(name):
                self._compilation.skip(name, "its compiled function was found only during the call")
        for link in links_in(self._model):
            if link.method != "forward" and torch_private.compiled_from(link.inner):
                self._compilation.skip(link.method, _OUTSIDE)

    def _module_called(self, probe: probes.Probe, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[probes.Ending]:
        module = probe.module
        if not torch_private.saved_hooks_allowed():  # Inside a `torch.func` transform.
            if probes.compiled_entry(module):
                self._compilation.skip(probe.name, IN_A_TRANSFORM)
            return []
        if len(probes.running) == 1 and not torch_private.in_backward():
            if module is self._model:
                self.refresh()
            if torch.is_grad_enabled():
                with torch_private.unobserved():
                    self.learning.batch_given((args, kwargs))
        self.learning.module_ran(probe.name)
        entry = probes.compiled_entry(module)
        self._see_weights(module, whole=entry is not None)
        endings = recomputations.module_called(probe, (args, kwargs))
        if entry and module in self._above_units and _size(module) > _LARGEST_OF_SEVERAL_UNITS:
            self._compilation.skip(probe.name, "it is compiled as a whole. Use engine.compile(), which goes by blocks")
        elif entry or type(module) in self._history.with_compiled_parts:
            endings += self._compilation.called(CompiledCall(probe.name, module, probe.call, entry), args, kwargs)
        return endings

    def wrap_compiled(self, module: nn.Module, method: str, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        if module not in self._modules:
            return call
        return functools.partial(self._run_region, name, module if method == "forward" else None, call)

    def _run_region(
        self, name: str, module: nn.Module | None, compiled: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if replay.under_way():
            return compiled(*args, **kwargs)
        if module is not None:
            self._see_weights(module, whole=True)
        endings = self._compilation.called(CompiledCall(name, module, compiled, compiled), args, kwargs)
        self._comparing += 1
        try:
            result = compiled(*args, **kwargs)
        finally:
            self._comparing -= 1
        for ending in endings:
            ending(result)
        return result

    def _see_weights(self, module: nn.Module, *, whole: bool) -> None:
        for param in module.parameters(recurse=whole):
            if info := info_of(param):
                self.weights.in_use(info)

    def _met_compiled_code(self) -> None:
        """A module that calls a compiled function is compared from its next call on, as are others of its class."""
        if self._comparing or any(probes.compiled_entry(probe.module) for probe in probes.running):
            return
        if probes.running and probes.running[-1].module not in self._above_units:
            self._history.with_compiled_parts.add(type(probes.running[-1].module))
            self._met_late.add(probes.running[-1].name)
        elif not torch_private.in_backward():
            self._compilation.skip(probes.running[-1].name if probes.running else "the script", _OUTSIDE)


def _size(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())
