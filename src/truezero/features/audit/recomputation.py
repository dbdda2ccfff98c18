"""Each recomputation reproduces its forward, whoever wrote the checkpoint function. There are two kinds.

One hides saved tensors behind hooks and computes them again when backward unpacks one, as torch's non-reentrant
checkpoint does. Every tensor that comes out must be the one that went in.

The other is an autograd function whose backward runs the forward again and starts a pass of its own. The roots of that
pass must be the function's outputs, and a module that gets the same inputs again must give the same outputs.

An autograd graph may span several engines, so the process has a single `RecomputationCheck`.
"""

import contextlib
import functools
import itertools
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from truezero import torch_private
from truezero.core.runtime import runtime
from truezero.features.audit import probes, replay
from truezero.features.audit.autograd_patches import around_autograd
from truezero.features.audit.findings import Finding, Tally
from truezero.features.audit.sketch import Sketch, has_values, rounding_bound, tensors_in

# These kernels save workspaces that they fill only in part, or running statistics.
_WITH_WORKSPACE = re.compile("BatchNorm|Rnn|Lstm|Ctc|EmbeddingBag|Attention|Rrelu|Cudnn|Miopen")
_NAMES_A_CHECKPOINT = re.compile("checkpoint|ckpt|recomput|remat", re.IGNORECASE)
_KEY = "truezero.features.audit"


class Mismatch(NamedTuple):
    # The place in the forward pass. The first difference is the cause of the rest.
    order: int
    module: str
    size: float
    drew: bool


@dataclass(eq=False)
class Span:
    """One run of a checkpointed function."""

    draws_before: Any
    draws_after: Any = None
    recomputed: bool = False
    differences: list[Mismatch] = field(default_factory=list)
    # For an autograd function: its outputs, and the modules that ran in it, with their inputs and outputs.
    outputs: list[Sketch] = field(default_factory=list)
    calls: dict[nn.Module, list[tuple[int, list[Sketch], list[Sketch], Any]]] = field(default_factory=dict)
    # The span's place in the forward pass, and the modules it calls directly. If it calls just one, it takes that name.
    module: str = ""
    depth: int = 0
    end: int = 0
    called: set[str] = field(default_factory=set)
    # For each nested pass that the span's backward started, how its roots differ from `outputs`, or None.
    passes: list[Mismatch | None] = field(default_factory=list)

    @property
    def drew(self) -> bool:
        return self.draws_after is not None and self.draws_before != self.draws_after


class RecomputationCheck:
    def __init__(self) -> None:
        self._tallies: list[Tally] = []
        self._patches = contextlib.ExitStack()
        # The threads on which an audited model has run. Other threads are not watched.
        self._threads: set[int] = set()
        self._order = itertools.count()
        self._applying: list[Span] = []
        self._unpacking: list[Span] = []
        self._recomputed: dict[Span, None] = {}
        # A norm's running statistics are saved for backward, change with every call, and do not enter the gradient.
        # In compiled code only their shape tells them apart.
        self._statistics: set[torch.Size] = set()
        self._met_compiled_code = False
        # The rounding bound of the narrowest dtype seen, since an fp32 tensor may have been computed from that dtype.
        self._coarsest = 0.0
        self.on_compiled_code: list[Callable[[], None]] = []

    def start(self, model: nn.Module, tally: Tally) -> None:
        for norm in filter(torch_private.keeps_running_statistics, model.modules()):
            self._statistics.update(buffer.shape for buffer in norm.buffers())
        if not self._tallies:
            self._coarsest, self._met_compiled_code = 0.0, False
            for function in (self._run_forward, self._run_backward):
                torch_private.transparent(function)
            self._threads = {threading.get_ident()}
            patches = around_autograd(self._threads, self._run_forward, self._run_backward, self._enter)
            self._patches.enter_context(patches)
        self._tallies.append(tally)
        for dtype in {param.dtype for param in model.parameters()}:
            self._coarsest = max(self._coarsest, rounding_bound(dtype, runtime.world.device))

    def stop(self, tally: Tally) -> None:
        self._tallies = [other for other in self._tallies if other is not tally]
        if not self._tallies:
            self._patches.close()
            self._recomputed.clear()

    def conclude(self, tally: Tally) -> None:
        """Move the results of all recomputations so far into `tally`, which is that of the first engine to step."""
        spans, self._recomputed = self._recomputed, {}
        firsts = []
        for span in spans:
            # A function that starts several backward passes is a solver or a tiled computation, not a checkpoint.
            found = span.differences + [each for each in span.passes if each and len(span.passes) == 1]
            if found:
                firsts.append(min(found))
            elif any(span.passes):
                tally.skip("recomputation", "its backward starts several passes", [span.module])
            else:
                tally.counts["recomputation", "reproduced their forward"] += 1
        tally.findings += map(_finding, sorted(firsts))

    # Saved-tensor hooks.

    def _enter(self, enter: Callable[[Any], None], hooks: saved_tensors_hooks) -> None:
        pack, unpack = hooks.pack_hook, hooks.unpack_hook
        if self._unpacking:
            self._unpacking[-1].recomputed = True  # Hooks that only offload or compress never come here.
        elif not replay.under_way() and not isinstance(pack, nn.Module):  # The compiler inlines hooks that are graphs.
            span = Span(replay.draws())
            hooks.pack_hook = functools.partial(self._pack, span, pack)
            hooks.unpack_hook = functools.partial(self._unpack, span, unpack)
        try:
            enter(hooks)
        finally:
            hooks.pack_hook, hooks.unpack_hook = pack, unpack

    @torch_private.never_compiled
    def _pack(self, span: Span, pack: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        note = None
        if self._tallies and has_values(tensor) and not _is_seed(tensor):
            span.draws_after = replay.draws()
            # `WeightCheck` covers weights. A small slice of one is enough to show that another module was recomputed.
            part = (slice(8),) * tensor.ndim if isinstance(torch_private.view_base(tensor), nn.Parameter) else ()
            note = Sketch(_part_of(tensor, part)), part, tensor.requires_grad, next(self._order), _running_module()
        return note, pack(tensor)

    def _is_workspace(self, tensor: Tensor, node: Any) -> bool:
        name = "" if node is None else node.name()
        return bool(_WITH_WORKSPACE.search(name)) or (name.startswith("Compiled") and tensor.shape in self._statistics)

    @torch_private.never_compiled
    def _unpack(self, span: Span, unpack: Callable[[Any], Tensor], packed: Any) -> Tensor:
        note, packed = packed
        node = torch_private.running_node()
        self._unpacking.append(span)
        try:
            tensor = unpack(packed)
        finally:
            self._unpacking.pop()
        if note and span.recomputed and self._tallies and has_values(tensor):
            sketch, part, differentiable, order, module = note
            self._recomputed[span] = None
            is_workspace = not differentiable and self._is_workspace(tensor, node)
            size = None if is_workspace else sketch.difference(_part_of(tensor, part))
            if size is not None and (self._repeats_exactly(tensor) or size > self._bound(tensor)):
                span.differences.append(Mismatch(order, module, size, span.drew))
        return tensor

    def _repeats_exactly(self, tensor: Tensor) -> bool:
        """Whether the same kernels ran twice, with no race between threads."""
        in_order = torch.are_deterministic_algorithms_enabled() or torch.get_num_threads() == 1
        return tensor.is_cpu and in_order and not self._met_compiled_code

    def _bound(self, tensor: Tensor) -> float:
        bound = rounding_bound(tensor.dtype, tensor.device)
        return max(bound, self._coarsest) if bound else 0.0

    # Autograd functions.

    def _run_forward(self, proceed: Callable[..., Any], cls: type, node: Any, args: Any, kwargs: Any) -> Any:
        depth = len(self._applying)
        try:
            span = self._before_function(cls, node)
            result = proceed(*args, **kwargs)
            if span is not None:
                self._after_function(span, cls, args, result)
            return result
        finally:
            del self._applying[depth:]

    @torch_private.never_compiled
    def _before_function(self, cls: type, node: Any) -> Span | None:
        if replay.under_way():
            return None
        if cls.__name__ == "CompiledFunction":
            self._met_compiled_code = True
            for listener in self.on_compiled_code:
                listener()
            return None
        if node is None:
            return None
        span = node.metadata[_KEY] = Span(replay.draws(), module=_running_module(), depth=len(probes.running))
        self._applying.append(span)
        return span

    @torch_private.never_compiled
    def _after_function(self, span: Span, cls: type, args: tuple[Any, ...], result: Any) -> None:
        span.draws_after, span.end = replay.draws(), next(self._order)
        if len(span.called) == 1:
            span.module = span.called.pop()
        # Only likely checkpoints are compared. A surrogate-gradient function, for example, shows none of these signs.
        has_code = span.calls or any(callable(arg) or isinstance(arg, torch.Generator) for arg in args)
        if span.drew or has_code or _NAMES_A_CHECKPOINT.search(cls.__name__):
            span.outputs = [Sketch(tensor) for tensor in tensors_in(result) if tensor.is_floating_point()]

    def _run_backward(self, proceed: Callable[..., Any], roots: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        self._check_roots(roots, gradients)
        return proceed(roots, gradients, *args, **kwargs)

    @torch_private.never_compiled
    def _check_roots(self, roots: Sequence[Any], gradients: Sequence[Tensor | None]) -> None:
        if (span := self._span_in_backward()) is None:
            return
        found = []
        for root, gradient in zip(roots, gradients, strict=False):
            # A sum that only serves to start the pass is not an output.
            if has_values(root) and (root.ndim or gradient is None or gradient != 1):
                sizes = [sketch.difference(root) or 0.0 for sketch in span.outputs if sketch.fits(root)]
                if sizes:
                    self._recomputed[span] = None
                    if min(sizes) > self._bound(root):
                        found.append(Mismatch(span.end, span.module, min(sizes), span.drew))
        span.passes.append(min(found, default=None))

    def _span_in_backward(self) -> Span | None:
        node = torch_private.running_node()
        is_function = isinstance(node, torch.autograd.function.BackwardCFunction)
        return node.metadata.get(_KEY) if is_function and not replay.under_way() and not self._unpacking else None

    def module_called(self, probe: probes.Probe, inputs: Any) -> list[probes.Ending]:
        self._threads.add(threading.get_ident())
        device = runtime.world.device
        if torch.is_autocast_enabled(device.type):
            self._coarsest = max(self._coarsest, rounding_bound(torch.get_autocast_dtype(device.type), device))
        if self._unpacking:
            self._unpacking[-1].recomputed = True
            return []
        span = self._applying[-1] if self._applying else self._span_in_backward()
        if span is None:
            return []
        ending = self._note_call if self._applying else self._compare_call
        if self._applying and len(probes.running) == span.depth + 1:
            span.called.add(probe.name)
        return [functools.partial(ending, span, probe, [Sketch(each) for each in tensors_in(inputs)], replay.draws())]

    def _note_call(self, span: Span, probe: probes.Probe, inputs: list[Sketch], before: Any, result: Any) -> None:
        outputs = [Sketch(tensor) for tensor in tensors_in(result)]
        draws = before, replay.draws()
        span.calls.setdefault(probe.module, []).append((next(self._order), inputs, outputs, draws))

    def _compare_call(self, span: Span, probe: probes.Probe, inputs: list[Sketch], before: Any, result: Any) -> None:
        outputs, found = list(tensors_in(result)), []
        for order, earlier_inputs, earlier_outputs, draws in span.calls.get(probe.module, []):
            if len(inputs) == len(earlier_inputs) and all(map(Sketch.same_bits, inputs, earlier_inputs)):
                # If the recomputation drew different random numbers, no difference is excused as rounding.
                redrew = draws[0] != draws[1] and draws != (before, replay.draws())
                pairs = [pair for pair in zip(earlier_outputs, outputs, strict=False) if pair[0].fits(pair[1])]
                # Outputs with no gradient may differ. If one enters the graph, the function's own outputs show it.
                pairs = [pair for pair in pairs if pair[1].requires_grad] or pairs
                sizes = [(sketch.difference(got) or 0.0, 0.0 if redrew else self._bound(got)) for sketch, got in pairs]
                size = max((size for size, bound in sizes if size > bound), default=0.0)
                found.append(Mismatch(order, probe.name, size, draws[0] != draws[1]))
        if found:
            self._recomputed[span] = None
            if all(each.size for each in found):
                span.differences.append(min(found))


def _is_seed(tensor: Tensor) -> bool:
    """Attention kernels save a seed and an offset, some on the host, and leave them unset without dropout."""
    is_small = not tensor.ndim or (tensor.numel() <= 2 and not tensor.is_cpu)
    return is_small and not (tensor.is_floating_point() or tensor.is_complex())


def _part_of(tensor: Tensor, part: tuple[slice, ...]) -> Tensor:
    with torch_private.unobserved():
        return tensor[part] if part else tensor


def _running_module() -> str:
    return probes.running[-1].name if probes.running else "model"


def _finding(difference: Mismatch) -> Finding:
    problem = "The recomputation did not reproduce the forward pass, so the gradients belong to another computation. "
    problem += f"It is off by {difference.size:.3g} of the values' size." if difference.size else "A last bit differs."
    if difference.drew:
        cause = (
            "it drew other random numbers, such as another dropout mask: preserve_rng_state=False, a checkpoint "
            "function that restores no generator or not this one, or a forward that was compiled and a recomputation "
            "that was not. If none of these applies, state that it reads changed in between."
        )
        advice = "use torch.utils.checkpoint with use_reentrant=False and preserve_rng_state=True."
    else:
        cause = (
            "the checkpointed code draws from a generator of its own, which no checkpoint restores, or state that it "
            "reads changed in between: a buffer, an attribute, train or eval mode, autocast or a weight."
        )
        advice = "draw from torch's default generator or outside the checkpoint, and change state only after backward."
    return Finding(
        "recomputation", problem, cause, advice, difference.module, None, runtime.world.rank, difference.size
    )


recomputations = RecomputationCheck()
