"""Unshards a unit's weights while it runs, and again when backward comes back to it.

While a unit runs, every view of its weights that autograd saves is replaced by a handle, so the buffer can be dropped
afterwards. Unpacking anything that the unit saved unshards it again. Backward thus finds its weights whatever the unit
returned, and a recomputation inside the unit sees the same plain parameters as its forward did.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truezero import torch_private
from truezero.core.backward import BackwardTracker
from truezero.core.executor import Executor, traced
from truezero.core.flat_param import FlatParam
from truezero.core.gather_scheduler import GatherScheduler, Needs, Pass, Visit
from truezero.core.registry import Registry
from truezero.core.saved_tensors import SavedActivation, WeightHandle, handle_for
from truezero.core.unsharded import Precision
from truezero.distributed.coordinator import Phase
from truezero.errors import UsageError

# In elements: how much may stay gathered because of `data_ptr()` outside a pass.
_MOST_PINNED = 1 << 30


@dataclass(eq=False)
class Unit:
    """A module whose weights are gathered together, like one given to `fully_shard`."""

    name: str
    needs: Needs
    # Only for the model's root: every flat of the model that is not persistent.
    flats_below: tuple[FlatParam, ...] = ()


class UnitCall:
    """One run of a unit or, with no unit, one use of parameters elsewhere. The autograd graph keeps it alive."""

    def __init__(self, unit: Unit | None, needs: Needs, parent: "UnitCall | None", during: Pass = Pass.SCRIPT) -> None:
        self.unit, self.needs, self.parent, self.during = unit, needs, parent, during
        self.thread = threading.get_ident()
        # Also has the flats of enclosing units whose weights were passed in.
        self.backward_needs = needs
        # The saved-tensor hooks of the script or of a checkpoint, which get everything but the weights.
        self.outer_hooks: torch_private.SavedHooks | None = None
        self.cleanup = contextlib.ExitStack()

    def visit(self, during: Pass) -> Visit | None:
        """Its place in the order that guides prefetching. A use between passes has none."""
        if self.unit or self.parent:
            return Visit(during, self.unit or tuple(self.needs))
        return None

    def need_in_backward(self, flat: FlatParam, precision: Precision) -> None:
        if flat not in self.backward_needs or precision > self.backward_needs[flat]:
            self.backward_needs = {**self.backward_needs, flat: precision}


class _Borrowed(NamedTuple):
    """A weight of a unit that is not running. Backward unshards it for this one operation only."""

    call: UnitCall
    handle: WeightHandle


class _Hook(functools.partial[Any]):
    """One of our saved-tensor hooks, bound to its `UnitCall`."""


class UnitCalls:
    """The stack of running units, and the saved-tensor hooks that bring backward back to them."""

    def __init__(
        self,
        executor: Executor,
        backward: BackwardTracker,
        registry: Registry,
        schedulers: Mapping[FlatParam, GatherScheduler],
    ) -> None:
        self._executor, self._backward, self._registry, self._schedulers = executor, backward, registry, schedulers
        self._running: list[UnitCall] = []
        # Calls that backward has come back to, outermost first, with what is unsharded for them.
        self._reopened: dict[UnitCall, Needs] = {}
        # Unsharded until the next backward pass ends, because autograd has saved the parameters and not handles.
        self._saved_directly: list[Needs] = []
        # Aliases that keep buffers alive, because the script took an address outside a pass.
        self.pinned: dict[FlatParam, Tensor] = {}
        self._active_schedulers: dict[GatherScheduler, None] = {}

    # Forward.

    def enter(self, unit: Unit) -> None:
        """Start a run of `unit`. `leave` must follow, also if this raises."""
        if self.has_nothing_to_do(unit):
            return
        forward = Pass.FORWARD if torch.is_grad_enabled() else Pass.INFERENCE
        during = Pass.BACKWARD if torch_private.in_backward() else forward
        # If this is the outermost unit, its buffers stay after forward, because backward needs them first.
        limits = [scheduler.limits for flat in unit.needs if (scheduler := self._schedulers.get(flat))]
        keep = during is Pass.FORWARD and all(limit.live and limit.reuse_distance for limit in limits)
        call = UnitCall(unit, unit.needs, None, during)
        call.cleanup.enter_context(
            self.scope(Phase.AFTER_FORWARD, "running a forward pass", unit.needs if keep else {})
        )
        call.parent = self._innermost()  # Only now is no other thread inside.
        self._running.append(call)
        if any(not flat.open_blocks for flat in unit.flats_below):
            self._executor.mark_needed()
        if unit.needs:
            self._start(call, call.visit(during))

    def has_nothing_to_do(self, unit: Unit) -> bool:
        """Whether something around the call has unsharded the unit, and neither autograd nor autocast will keep it."""
        return (
            not (torch.is_grad_enabled() or unit.flats_below)
            and all(flat.is_unsharded for flat in unit.needs)
            and self._executor.in_scope
            and not (self.runs_of(unit) or torch_private.in_backward())
            and not (torch_private.inside_autocast() and torch.is_autocast_cache_enabled())
        )

    def leave(self, unit: Unit, error: BaseException | None = None) -> None:
        """End the innermost run of `unit`, and any inside it that an interrupt left open."""
        while self.runs_of(unit):
            call = self._running.pop()
            call.cleanup.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]
            if call.unit is unit:
                return

    def _start(self, call: UnitCall, visit: Visit | None) -> None:
        self.unshard(call.needs, visit)
        for flat in call.needs:
            if flat.is_unsharded:  # If the script holds exact weights, backward must see the same.
                call.need_in_backward(flat, flat.bound_buffer.precision)
        if not torch_private.saved_hooks_allowed():  # Inside a `torch.func` transform.
            self._saved_directly.append(call.needs)
            return
        call.cleanup.callback(self.reshard, call.needs, call.during)
        if torch.is_autocast_cache_enabled():  # It would keep every weight's cast until the autocast block ends.
            torch.set_autocast_cache_enabled(False)
            call.cleanup.callback(torch.set_autocast_cache_enabled, True)
        outer = torch_private.current_saved_hooks()
        outer_call = _call_of(outer)
        call.outer_hooks = outer_call.outer_hooks if outer_call else outer
        if outer and not outer_call and call.unit is None:
            torch_private.push_saved_hooks((_Hook(self._pack_for_outer_hooks, call), outer[1]))
        else:
            torch_private.push_saved_hooks((_Hook(self._pack, call), _Hook(self._unpack, call)))
        call.cleanup.callback(torch_private.pop_saved_hooks)
        self._backward.note_gathering_graph(call)

    def _pack(self, call: UnitCall, tensor: Tensor) -> Any:
        if handle := handle_for(tensor, {} if call.outer_hooks else call.needs, self._registry):
            flat = handle.info.flat
            if not flat.is_unsharded:
                return _Borrowed(UnitCall(None, {flat: handle.precision}, call), handle)
            call.need_in_backward(flat, handle.precision)
            return handle
        if call.outer_hooks:
            return call.outer_hooks[0](tensor)
        return SavedActivation.of(tensor)

    def _pack_for_outer_hooks(self, call: UnitCall, tensor: Tensor) -> Any:
        """For a parameter that is gathered on use inside a checkpoint, which must get every saved tensor.

        It counts them, and the count must not depend on whether a weight happened to be unsharded. It would also keep
        a frozen parameter itself, which is about to be resharded, so it gets an alias.
        """
        assert call.outer_hooks is not None
        return call.outer_hooks[0](Tensor.detach(tensor) if self._registry.get(tensor) else tensor)

    def watch_context(self, context: Any) -> None:
        """A custom function has begun. bitsandbytes' keep a view of the weight on this `ctx`, past the hooks above."""
        call = self._running[-1] if self._running else None
        if call and call.thread == threading.get_ident() and any(flat.placement.packed for flat in call.needs):
            call.cleanup.callback(self._pack_attributes, call, weakref.ref(context))

    def _pack_attributes(self, call: UnitCall, reference: weakref.ref[Any]) -> None:
        """Put handles in the place of such views, and the views back only while the function's backward runs."""
        if (node := reference()) is None:
            return
        handles: list[_Hook] = []

        def pack(tensor: Tensor) -> Any:
            if (handle := handle_for(tensor, {}, self._registry)) is None or handle.info.flat not in call.needs:
                return tensor
            handles.append(_Hook(self._unpack, call, handle))
            return handles[-1]

        packed = {name: torch_private.map_instances(Tensor, pack, value) for name, value in vars(node).items()}
        if handles:
            packed = {name: value for name, value in packed.items() if torch_private.instances_in(_Hook, value)}
            vars(node).update(packed)
            # The hooks ask autograd for the node, since a reference to it would keep the graph alive.
            unpacked = functools.partial(torch_private.map_instances, _Hook, _Hook.__call__, packed)
            node.register_prehook(lambda _: vars(torch_private.running_node()).update(unpacked()))
            node.register_hook(lambda *_: vars(torch_private.running_node()).update(packed))

    # Backward.

    def _unpack(self, call: UnitCall, packed: Any) -> Tensor:
        if isinstance(packed, _Borrowed):
            return self._unpack(packed.call, packed.handle)
        is_unsharded = bool(self._reopened) and next(reversed(self._reopened)) is call
        if not is_unsharded and (is_unsharded := self._backward.join(self._end_backward)):
            self._reopen(call)
        with contextlib.nullcontext() if is_unsharded else self.using(call.backward_needs, "reading saved tensors"):
            if isinstance(packed, WeightHandle | SavedActivation):
                return packed.restore()
            assert call.outer_hooks is not None
            return call.outer_hooks[1](packed)

    def _reopen(self, call: UnitCall) -> None:
        """Backward has reached `call`, and so has finished with every call that does not enclose it."""
        if call in self._reopened:
            return
        lineage = [call]
        while parent := lineage[-1].parent:
            lineage.append(parent)
        for other in [other for other in self._reopened if other not in lineage]:
            self.reshard(self._reopened.pop(other), Pass.BACKWARD)
        self.unshard(call.backward_needs, call.visit(Pass.BACKWARD))
        self._reopened[call] = call.backward_needs

    def reopening(self, recompute: Callable[..., None]) -> Callable[..., None]:
        """Wrap a checkpoint's recomputation. With no tensor arguments, it saves nothing that would reopen the unit."""
        if not self._running or self._running[-1].thread != threading.get_ident():
            return recompute
        call = self._running[-1]

        def run(*args: Any) -> None:
            if self._backward.join(self._end_backward):
                self._reopen(call)
            recompute(*args)

        return run

    def _end_backward(self) -> None:
        while self._reopened:
            self.reshard(self._reopened.popitem()[1], Pass.BACKWARD)
        self.reshard_saved_directly()
        if not self._running:
            self._end_pass({})

    def reshard_saved_directly(self) -> None:
        while self._saved_directly:
            self.reshard(self._saved_directly.pop(), Pass.SCRIPT)

    # Uses outside the units.

    @contextlib.contextmanager
    def using(self, needs: Needs, activity: str) -> Iterator[None]:
        """Unshard flats for one use. Their buffers stay until the next all-gather, for a run of such uses."""
        with self.scope(Phase.AFTER_USE, activity, keep=needs):
            call = UnitCall(None, needs, self._innermost())
            with call.cleanup:
                self._start(call, call.visit(call.parent.during) if call.parent else None)
                yield

    def hold(self, flat: FlatParam) -> None:
        """Keep a flat unsharded until the outermost scope ends, or until its scheduler releases it."""
        if scheduler := self._schedulers.get(flat):
            with scheduler.unrecorded():
                self.unshard({flat: flat.pass_precision})
            scheduler.held[flat] = None

    def pin(self, flat: FlatParam, alias: Tensor) -> None:
        """Keep a buffer whose address the script has taken: until the running unit ends, or else the next step."""
        if self.in_pass() and self._running:
            self._running[-1].cleanup.callback(id, alias)
        elif torch_private.in_backward():
            self._backward.join(functools.partial(id, alias))  # type: ignore[arg-type]
        elif flat not in self.pinned and self.pinned and sum(f.layout.numel for f in self.pinned) > _MOST_PINNED:
            raise UsageError(
                f"The address of a parameter of {flat.name} would keep it gathered, and too many others already are. "
                "Take addresses inside zero.GatheredParameters. To find tied weights, compare them with `is`."
            )
        else:
            self.pinned[flat] = alias

    @contextlib.contextmanager
    def without_handles(self) -> Iterator[None]:
        """Lift our saved-tensor hooks, for a `torch.func` transform inside a unit. The unit then stays unsharded."""
        lifted = []
        while (hooks := torch_private.current_saved_hooks()) and (call := _call_of(hooks)):
            torch_private.pop_saved_hooks()
            lifted.append(hooks)
            self.unshard(call.needs)
            self._saved_directly.append(call.needs)
        try:
            yield
        finally:
            for hooks in reversed(lifted):
                torch_private.push_saved_hooks(hooks)

    # Shared by all of the above.

    @contextlib.contextmanager
    def scope(self, ends_in: Phase, activity: str, keep: Needs | None = None) -> Iterator[None]:
        """An executor scope for work that may gather. When the outermost ends, buffers beyond the limits are freed."""
        self._backward.join(self._end_backward)
        is_outermost = not self._executor.in_scope
        with self._executor.scope(ends_in, activity):
            try:
                yield
            finally:
                if is_outermost:
                    self._end_pass(keep or {})

    def unshard(self, needs: Needs, visit: Visit | None = None) -> None:
        """Call this inside a scope. Flats that a model shares with an earlier one have that engine's scheduler."""
        by_scheduler: dict[GatherScheduler, dict[FlatParam, Precision]] = {}
        for flat, precision in needs.items():
            if scheduler := self._schedulers.get(flat):  # A freed flat has none.
                by_scheduler.setdefault(scheduler, {})[flat] = precision
        done: list[FlatParam] = []
        try:
            for scheduler, own in by_scheduler.items():
                self._active_schedulers[scheduler] = None
                with traced("gather", own):
                    scheduler.unshard(own, visit)
                done += own
        except BaseException:
            self.reshard(done, Pass.SCRIPT)
            raise

    def reshard(self, flats: Iterable[FlatParam], during: Pass) -> None:
        for flat in flats:
            if scheduler := self._schedulers.get(flat):
                self._active_schedulers[scheduler] = None
                scheduler.reshard(flat, during)

    def _end_pass(self, keep: Needs) -> None:
        while self._active_schedulers:
            self._active_schedulers.popitem()[0].end_pass(keep)

    def _innermost(self) -> UnitCall | None:
        return self._running[-1] if self._running else next(reversed(self._reopened), None)

    @staticmethod
    def has_outer_hooks() -> bool:
        """Whether saved-tensor hooks other than the units' are in place, such as a checkpoint's."""
        hooks = torch_private.current_saved_hooks()
        return (call.outer_hooks if (call := _call_of(hooks)) else hooks) is not None

    def in_pass(self) -> bool:
        """Whether a unit or a backward pass is running."""
        return (bool(self._running) and self._executor.guard.is_mine) or torch_private.in_backward()

    def is_running(self, unit: Unit) -> bool:
        """False if a checkpoint has begun since: its recomputation will enter the unit anew, and must save the same."""
        if not self.runs_of(unit) or self._running[-1].unit is not unit:
            return False
        return not unit.needs or _call_of(torch_private.current_saved_hooks()) is self._running[-1]

    def runs_of(self, unit: Unit) -> int:
        runs = [call.unit for call in self._running].count(unit)
        return runs if runs and self._executor.guard.is_mine else 0


def _call_of(hooks: torch_private.SavedHooks | None) -> UnitCall | None:
    return hooks[0].args[0] if hooks and isinstance(hooks[0], _Hook) else None
