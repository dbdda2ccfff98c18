"""Keeps weights whole while a unit runs, and again when backward comes back to it.

While a unit runs, every view of its weights that autograd saves is replaced by a handle, so the buffer can be dropped
afterwards. Unpacking anything that the unit saved gathers it again. Backward thus finds its weights whatever the unit
returned, and a recomputation inside the unit sees the same plain parameters as its forward did.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truezero import torch_private
from truezero.sharding.backward import tracker
from truezero.sharding.flat import Flat, traced
from truezero.sharding.gatherer import Gatherer, Needs, Visit
from truezero.sharding.handles import Handle, Saved, handle_for
from truezero.sharding.registry import slot_of
from truezero.transport.agreement import Stance
from truezero.transport.world import get_world


@dataclass(eq=False)
class Unit:
    """A module whose weights are gathered together."""

    name: str
    needs: Needs
    # For the model's root: all of its flats that are gathered.
    flats_below: tuple[Flat, ...] = ()


class Call:
    """One run of a unit, or with no unit, one use of parameters elsewhere."""

    def __init__(self, unit: Unit | None, needs: Needs, parent: Call | None) -> None:
        self.unit, self.needs, self.parent = unit, needs, parent
        # Also flats of enclosing units, whose weights were passed in.
        self.backward_needs = needs
        self.phase = "backward"
        self.outer_hooks: torch_private.SavedHooks | None = None
        self.cleanup = contextlib.ExitStack()

    def lineage(self) -> Iterator[Call]:
        call: Call | None = self
        while call:
            yield call
            call = call.parent

    def pack(self, tensor: Tensor) -> Any:
        if handle := handle_for(tensor, {} if self.outer_hooks else self.needs):
            flat = handle.slot.flat
            if not flat.shown:  # Borrowed from a unit that is not running, and needed for this one operation only.
                return _Borrowed(Call(None, {flat: handle.exact}, self), handle)
            if flat not in self.backward_needs or handle.exact > self.backward_needs[flat]:
                self.backward_needs = {**self.backward_needs, flat: handle.exact}
            return handle
        if self.outer_hooks:
            return self.outer_hooks[0](tensor)
        return Saved(tensor.detach(), torch_private.version_of(tensor))

    def pass_on(self, tensor: Tensor) -> Any:
        """Give all to the enclosing hooks. A checkpoint counts what it gets, which thus must not depend on whether a
        weight happened to be whole. It would keep a frozen parameter itself, which is about to be hidden."""
        assert self.outer_hooks is not None
        return self.outer_hooks[0](Tensor.detach(tensor) if slot_of(tensor) else tensor)

    def unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, _Borrowed):
            return packed.call.unpack(packed.handle)
        if not (_reopened and next(reversed(_reopened)) is self):
            if not tracker.join(_close_reopened):
                with using(self.backward_needs, "reading saved tensors"):
                    return self._restore(packed)
            _reopen(self)
        return self._restore(packed)

    def _restore(self, packed: Any) -> Tensor:
        if isinstance(packed, Handle | Saved):
            return packed.restore()
        assert self.outer_hooks is not None
        return self.outer_hooks[1](packed)


class _Borrowed(NamedTuple):
    call: Call
    handle: Handle


_running: list[Call] = []
# Calls that backward has come back to, outermost first, with what is held for them.
_reopened: dict[Call, Needs] = {}
# Held until the next backward pass ends, because autograd refers to the parameters themselves.
_stranded: list[Needs] = []
_busy: dict[Gatherer, None] = {}


def _hold(needs: Needs, visit: Visit | None) -> None:
    """Flats that a model shares with an earlier one belong to that one's gatherer."""
    held: list[Flat] = []
    try:
        for gatherer in dict.fromkeys(flat.gatherer for flat in needs):
            assert gatherer is not None
            _busy[gatherer] = None
            own = {flat: exact for flat, exact in needs.items() if flat.gatherer is gatherer}
            with traced("gather", own):
                gatherer.hold(own, visit)
            held += own
    except BaseException:
        release(held, "use")
        raise


def release(flats: Iterable[Flat], phase: str) -> None:
    for flat in flats:
        assert flat.gatherer is not None
        _busy[flat.gatherer] = None
        update_follows = phase == "backward" and flat.gradient is not None and flat.gradient.update_follows
        flat.gatherer.release(flat, phase, update_follows=update_follows)


def _reopen(call: Call) -> None:
    if call in _reopened:
        return
    lineage = set(call.lineage())
    for other in [other for other in _reopened if other not in lineage]:
        release(_reopened.pop(other), "backward")
    _hold(call.backward_needs, Visit("backward", call.unit) if call.unit else None)
    _reopened[call] = call.backward_needs


def reopening(recompute: Callable[..., None]) -> Callable[..., None]:
    """A checkpoint with no tensor arguments saves nothing that would bring backward back to the running unit."""
    if not _running:
        return recompute
    call = _running[-1]

    def run(*args: Any) -> None:
        if tracker.join(_close_reopened):
            _reopen(call)
        recompute(*args)

    return run


def _close_reopened() -> None:
    while _reopened:
        release(_reopened.popitem()[1], "backward")
    release_stranded()
    if not _running:
        _rest({})


def release_stranded() -> None:
    while _stranded:
        release(_stranded.pop(), "use")


def _rest(keep: Needs) -> None:
    while _busy:
        _busy.popitem()[0].rest(keep)


@contextlib.contextmanager
def scope(stance: Stance, doing: str, keep: Needs | None = None) -> Iterator[None]:
    """Around work that may gather. When the outermost ends, memory is given back and the other ranks are served."""
    tracker.join(_close_reopened)
    agreement = get_world().agreement
    outermost = not agreement.in_scope
    with agreement.scope(stance, doing):
        try:
            yield
        finally:
            if outermost:
                _rest(keep or {})


@contextlib.contextmanager
def using(needs: Needs, doing: str) -> Iterator[None]:
    """Make flats whole for one use outside their units. They stay until the next gather, for a run of such uses."""
    with scope(Stance.AFTER_USE, doing, keep=needs):
        call = Call(None, needs, _innermost())
        with call.cleanup:
            _start(call, None)
            yield


def hold_for_script(flats: Iterable[Flat], doing: str) -> None:
    """Make flats whole and exact, until they are released."""
    get_world().agreement.await_others(doing)
    with scope(Stance.AFTER_USE, doing):
        _hold(dict.fromkeys(flats, True), None)


def in_pass() -> bool:
    """Whether a unit or a backward pass is running."""
    return any(call.unit for call in _running) or torch_private.in_backward()


def enter(unit: Unit) -> None:
    """Start a run of `unit`. `leave` must follow, also if this raises."""
    call = Call(unit, unit.needs, _innermost())
    _running.append(call)
    if not torch_private.in_backward():
        call.phase = "forward" if torch.is_grad_enabled() else "inference"
    # The root's weights are the first that backward needs.
    limits = [flat.gatherer.limits for flat in unit.needs if flat.gatherer]
    keep = call.phase == "forward" and all(limit.live and limit.reuse_distance for limit in limits)
    call.cleanup.enter_context(scope(Stance.AFTER_FORWARD, "running a forward pass", unit.needs if keep else None))
    if any(not flat.pins for flat in unit.flats_below):
        get_world().agreement.engage()
    if unit.needs:
        _start(call, Visit(call.phase, unit))


def leave(unit: Unit, error: BaseException | None = None) -> None:
    """End the innermost run of `unit`, and any inside it that an interrupt left open."""
    while any(call.unit is unit for call in _running):
        call = _running.pop()
        call.cleanup.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]
        if call.unit is unit:
            return


def is_running(unit: Unit) -> bool:
    """Not if a checkpoint has begun since: its recomputation will enter the unit anew, and must save the same."""
    if not _running or _running[-1].unit is not unit:
        return False
    return not unit.needs or _call_of(torch_private.current_saved_hooks()) is _running[-1]


def runs_of(unit: Unit) -> int:
    return sum(call.unit is unit for call in _running)


def _innermost() -> Call | None:
    return _running[-1] if _running else next(reversed(_reopened), None)


def _start(call: Call, visit: Visit | None) -> None:
    _hold(call.needs, visit)
    for flat, exact in call.needs.items():
        if not exact and flat.shown and flat.shown.exact:  # The script holds them, and backward must see the same.
            call.backward_needs = {**call.backward_needs, flat: True}
    if not torch_private.saved_hooks_allowed():  # Inside a `torch.func` transform.
        _stranded.append(call.needs)
        return
    call.cleanup.callback(release, call.needs, call.phase if call.unit else "use")
    if torch.is_autocast_cache_enabled():  # It would hold every weight's cast until the autocast block ends.
        torch.set_autocast_cache_enabled(False)
        call.cleanup.callback(torch.set_autocast_cache_enabled, True)
    outer = torch_private.current_saved_hooks()
    outer_call = _call_of(outer)
    call.outer_hooks = outer_call.outer_hooks if outer_call else outer
    if outer and not outer_call and call.unit is None:
        torch_private.push_saved_hooks((call.pass_on, outer[1]))
    else:
        torch_private.push_saved_hooks((call.pack, call.unpack))
    call.cleanup.callback(torch_private.pop_saved_hooks)


def _call_of(hooks: torch_private.SavedHooks | None) -> Call | None:
    owner = getattr(hooks and hooks[0], "__self__", None)
    return owner if isinstance(owner, Call) else None


@contextlib.contextmanager
def without_handles() -> Iterator[None]:
    """Lift our saved-tensor hooks, for a `torch.func` transform inside a unit. The unit then stays whole."""
    lifted = []
    while (hooks := torch_private.current_saved_hooks()) and (call := _call_of(hooks)):
        torch_private.pop_saved_hooks()
        lifted.append(hooks)
        _hold(call.needs, None)
        _stranded.append(call.needs)
    try:
        yield
    finally:
        for hooks in reversed(lifted):
            torch_private.push_saved_hooks(hooks)
