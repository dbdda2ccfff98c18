"""Each compiled unit's outputs and gradients match eager execution.

The outputs of every call are compared with an eager replay. The gradients of each compiled graph are compared once in a
step, by replaying both ways with the same random gradient of the outputs. Compiled code draws other random numbers than
eager code, so a unit that draws any is compiled a second time, with eager's draws, and that is judged.
"""

import functools
import itertools
import types
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.core.runtime import runtime
from truezero.features.audit.findings import Finding, Tally, Uncheckable
from truezero.features.audit.probes import Ending
from truezero.features.audit.replay import Outcome, RecordedCall
from truezero.features.audit.sketch import relative_difference

# How many pairs of opposite perturbations are applied to a unit's inputs, to see how much it magnifies rounding.
_SHAKES = 3
# A unit of so few parameters is cheap enough to be replayed in full even if another shares its graph.
_SMALL = 1 << 18
IN_A_TRANSFORM = "it runs inside a torch.func transform"


@dataclass
class CompiledCall:
    name: str
    module: nn.Module | None
    # `call` is what the run calls. `compiled` is what `torch.compile` returned: `call` itself, or a part of it.
    call: Callable[..., Any]
    compiled: Callable[..., Any] | None


class CompilationHistory:
    """The compilation check's state that is kept from one audited step to the next."""

    def __init__(self) -> None:
        # For each compiled graph, the units that share it and how often each was chosen for the gradient comparison.
        self.turns: dict[Hashable, Counter[str]] = {}
        self._twins: list[tuple[object, Callable[..., Any]]] = []
        self.draws_otherwise: set[Hashable] = set()
        # Classes of modules that are not compiled, but call a function that is.
        self.with_compiled_parts: set[type] = set()

    def twin(self, subject: CompiledCall) -> Callable[..., Any]:
        """Compile `subject` again with the same back end and a separate cache, so the run never uses these graphs."""
        source = subject.compiled and torch_private.compiled_from(subject.compiled)
        if not source:
            raise Uncheckable("it draws random numbers in a compiled function that is not a module's forward")
        original, backend = source
        if not any(known == backend for known, _ in self._twins):
            fresh = types.FunctionType(_forwarding.__code__.replace(), globals())
            self._twins.append((backend, torch.compile(fresh, backend=lambda graph, inputs: backend(graph, inputs))))
        return functools.partial(next(twin for known, twin in self._twins if known == backend), original)


def _forwarding(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class CompilationCheck:
    def __init__(self, history: CompilationHistory, tally: Tally) -> None:
        self._history, self._tally = history, tally
        self._seen: set[tuple[str, bool]] = set()
        self._graphs_done: set[Hashable] = set()

    def called(self, subject: CompiledCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Ending]:
        key = subject.name, torch.is_grad_enabled()
        repeats = torch_private.in_backward() or not torch.is_grad_enabled()
        if repeats and key in self._seen:
            return []
        if not torch_private.saved_hooks_allowed():
            self.skip(subject.name, IN_A_TRANSFORM)
            return []
        self._seen.add(key)
        source = subject.compiled and torch_private.compiled_from(subject.compiled)
        with self._tally.skipping_on_error("compilation", [subject.name]):
            call = RecordedCall(subject.module, source and source[0], args, kwargs)
            return [functools.partial(self._check, subject, call)]
        return []

    def skip(self, name: str, reason: str) -> None:
        self._tally.skip("compilation", reason, [name])

    def has_seen(self, name: str) -> bool:
        return (name, True) in self._seen

    def _check(self, subject: CompiledCall, call: RecordedCall, result: Any) -> None:
        actual = call.outcome(result)
        graph: Any = actual.signature, type(subject.module), tuple(output.shape for output in actual.outputs)
        if any(output.detach().any() for output in actual.outputs):
            in_full = self._takes_turn((graph, _is_small(subject.module) and subject.name), subject.name)
        else:  # Zeros, as from a chunk of the loss with no labels, must not stand for the later calls.
            in_full = True
            self._seen.discard((subject.name, torch.is_grad_enabled()))
        if graph in self._history.draws_otherwise and not in_full:
            self._tally.counts["compilation", "with random draws were judged by their graph"] += 1
            return
        with self._tally.skipping_on_error("compilation", [subject.name]), call.replaying():
            self._compare(subject, call, actual, graph, in_full)

    def _takes_turn(self, graph: Hashable, name: str) -> bool:
        turns = self._history.turns.setdefault(graph, Counter())
        turns[name] += 0
        if graph in self._graphs_done or turns[name] > min(turns.values()):
            return False
        self._graphs_done.add(graph)
        turns[name] += 1
        return True

    def _compare(
        self, subject: CompiledCall, call: RecordedCall, actual: Outcome, graph: Hashable, in_full: bool
    ) -> None:
        gradients = in_full and bool(actual.signature)
        eager = call.eagerly(subject.call, gradients=gradients)
        suspects = _beyond(_differences(actual, eager), call.bound)
        if gradients and not (call.is_random and (suspects or graph in self._history.draws_otherwise)):
            with torch.compiler.set_stance("eager_on_recompile"):
                again = call.compiled(subject.call, gradients=True)
            if again.signature != actual.signature:
                again = self._with_eager_draws(subject, call, eager, gradients)
            suspects = _beyond(_differences(Outcome(actual.outputs, gradients=again.gradients), eager), call.bound)
        if call.is_random and (suspects or (in_full and graph in self._history.draws_otherwise)):
            self._history.draws_otherwise.add(graph)
            suspects = _beyond(_differences(self._with_eager_draws(subject, call, eager, gradients), eager), call.bound)
        if suspects and (worst := self._unexplained(subject, call, eager, suspects)):
            self._fail(subject, *worst)
        else:
            self._tally.counts["compilation", "calls match eager execution"] += 1
            self._tally.counts["compilation", "in their gradients too"] += gradients

    def _with_eager_draws(self, subject: CompiledCall, call: RecordedCall, eager: Outcome, gradients: bool) -> Outcome:
        with torch_private.eager_draws(), torch_private.region_settings():
            outcome = call.compiled(self._history.twin(subject), gradients=gradients)
        if outcome.draws not in (eager.draws, call.draws_before):
            raise Uncheckable("its back end cannot be made to draw the same random numbers")
        return outcome

    def _unexplained(
        self, subject: CompiledCall, call: RecordedCall, eager: Outcome, suspects: dict[str, float]
    ) -> tuple[str, float, float] | None:
        """The first difference, with its bound, that rounding cannot explain.

        A router's choice, a ReLU at zero or a gradient that cancels to nothing magnifies rounding without limit. Eager
        execution on slightly wrong inputs shows by how much.
        """
        bounds = dict.fromkeys(suspects, call.bound)
        for seed, sign in itertools.product(range(_SHAKES), (1, -1)):
            shake = 100 * seed, sign * call.bound / 2
            noise = _differences(call.eagerly(subject.call, gradients=bool(eager.gradients), shake=shake), eager)
            bounds = {name: max(bound, call.bound + 2 * noise.get(name, 0.0)) for name, bound in bounds.items()}
            if all(size <= bounds[name] for name, size in suspects.items()):
                return None
        beyond = [(name, size, bounds[name]) for name, size in suspects.items() if size > bounds[name]]
        return min(
            beyond, key=lambda found: (not found[0].startswith("output "), found[0].startswith("input "), -found[1])
        )

    def _fail(self, subject: CompiledCall, name: str, size: float, bound: float) -> None:
        is_parameter = not name.startswith(("output ", "input "))
        parameter = (
            f"{subject.name}.{name}".removeprefix("model." * (subject.name == "model")) if is_parameter else None
        )
        what = name if name.startswith("output ") else f"the gradient of {parameter or name}"
        problem = (
            f"Compiled, {what} differs from eager execution by {size:.3g} of its size. Rounding explains {bound:.3g}."
        )
        cause = "a fault in the compiler or in a custom kernel, or code that takes another path when compiled."
        advice = (
            'compile with backend="aot_eager" to tell tracing from code generation, or leave this module uncompiled.'
        )
        self._tally.findings.append(
            Finding("compilation", problem, cause, advice, subject.name, parameter, runtime.world.rank, size)
        )


def _is_small(module: nn.Module | None) -> bool:
    return module is None or sum(param.numel() for param in module.parameters()) <= _SMALL


def _differences(got: Outcome, want: Outcome) -> dict[str, float]:
    pairs = {f"output {at}": pair for at, pair in enumerate(zip(got.outputs, want.outputs, strict=False))}
    pairs |= {name: (got.gradients[name], want.gradients[name]) for name in got.gradients if name in want.gradients}
    with torch_private.unobserved():
        return {name: relative_difference(*pair, floor=_underflow(pair[1])) for name, pair in pairs.items()}


def _underflow(values: Tensor) -> float:
    """Eager fp16 loses what is smaller than this after every operation, and compiled code only at the end."""
    return torch.finfo(torch.float16).tiny / 16 if values.dtype == torch.float16 else 0.0


def _beyond(differences: dict[str, float], bound: float) -> dict[str, float]:
    return {name: size for name, size in differences.items() if size > bound}
