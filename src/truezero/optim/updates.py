"""Runs the user's optimizer on the masters. The optimizer does its own maths.

One that is known to treat each element alone gets this rank's pieces. Any other gets whole tensors, each on one rank.
Between updates, the optimizer's groups and state name the model's own parameters.
"""

import contextlib
import inspect
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truezero import log
from truezero.errors import UsageError
from truezero.optim.lamb import Lamb
from truezero.optim.lion import Lion
from truezero.optim.muon import Muon
from truezero.optim.trial import seeing_only, treats_tensors_alone
from truezero.sharding.gradients import FlatGradient
from truezero.sharding.places import Filed, Place, copy_to, fetch, move_to, prefetch
from truezero.sharding.registry import Slot, slot_of
from truezero.sharding.store import assemble, by_flat, rewrite, scatter
from truezero.transport.world import get_world

_ELEMENT_WISE: tuple[type[Optimizer], ...] = (
    *(torch.optim.Adadelta, torch.optim.Adagrad, torch.optim.Adam, torch.optim.Adamax, torch.optim.AdamW),
    *(torch.optim.ASGD, torch.optim.NAdam, torch.optim.RAdam, torch.optim.RMSprop, torch.optim.Rprop),
    *(torch.optim.SGD, Lion),
)
# These need whole tensors, but treat each alone.
_TENSOR_WISE: tuple[type[Optimizer], ...] = (Lamb, Muon, torch.optim.Adafactor, torch.optim.Muon)
# State of those optimizers that is one number for the whole parameter, which matters where that is a scalar too.
COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
# For each optimizer that has been sharded, the part of each parameter that its state covers.
_covered: weakref.WeakKeyDictionary[Optimizer, dict[int, object]] = weakref.WeakKeyDictionary()
# Each slot's group, as an index into the optimizer's groups.
Members = Mapping[Slot, int]


def _steps_like(optimizer: Optimizer, kinds: Iterable[type[Optimizer]]) -> bool:
    """A subclass counts as long as it does not override `step`."""
    return any(inspect.unwrap(type(optimizer).step) is inspect.unwrap(kind.step) for kind in kinds)


def state_copies(optimizer: Optimizer, group: Mapping[str, Any]) -> int:
    """How many tensors of a parameter's size the optimizer keeps for one in `group`. 0 for an unknown optimizer."""
    kind = next((kind for kind in _ELEMENT_WISE + _TENSOR_WISE if _steps_like(optimizer, [kind])), None)
    if kind is None:
        return 0
    sample = torch.ones(2, 3, dtype=torch.float32, device="cpu")
    sample.grad = torch.ones_like(sample)
    on_host = {"params": [sample], "lr": 0.0, "fused": None, "foreach": None, "capturable": False}
    trial = kind([{key: value for key, value in group.items() if key != "param_names"} | on_host])  # type: ignore[call-arg]
    trial.step()
    return sum(isinstance(value, Tensor) and value.shape == sample.shape for value in trial.state[sample].values())


def _gradient_of(slot: Slot) -> FlatGradient:
    assert slot.flat.gradient is not None
    return slot.flat.gradient


class Updater:
    whole_tensors: bool

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def update(self, members: Members, divisor: float) -> None:
        """Apply the totals of `members`, divided by `divisor`."""
        raise NotImplementedError

    def share_of(self, slot: Slot) -> slice | None:
        """The elements whose state this rank keeps, or None if it keeps nothing of this parameter."""
        raise NotImplementedError

    def state_of(self, slot: Slot) -> dict[str, Any]:
        """This rank's state. Tensors in it may be offloaded: `fetch` them."""
        return self.optimizer.state.get(slot.param, {})  # type: ignore[arg-type]

    def set_state(self, slot: Slot, state: Mapping[str, Any], place: Place | None = None) -> None:
        """Keep this rank's state in `place`, by default where the master is. Counters stay as they are."""
        param, place = slot.param, place or _gradient_of(slot).place
        assert param is not None
        self.optimizer.state.pop(param, None)
        if state:
            self.optimizer.state[param] = {
                name: move_to(place, value) if _is_bulky(value) else value for name, value in state.items()
            }

    def adopt_state(self, members: Members) -> None:
        """Cut down whatever state the optimizer came with to this rank's share."""
        earlier = _covered.get(self.optimizer, {})
        shares = {slot: self.share_of(slot) for slot in members}
        with get_world().failing_together("sharding the optimizer"):
            for slot, share in shares.items():
                if id(slot.param) in earlier and self.optimizer.state and earlier[id(slot.param)] != share:
                    raise UsageError(
                        f"The optimizer's state of {slot.name} was sharded in another way by an earlier initialize(). "
                        "Pass a new optimizer. To carry state over, use save_checkpoint and load_checkpoint."
                    )
        for slot, share in shares.items():
            if id(slot.param) not in earlier:
                state = self.state_of(slot).items() if share else ()
                self.set_state(slot, {name: self._own_part(slot, name, value) for name, value in state})
        _covered[self.optimizer] = {id(slot.param): share for slot, share in shares.items()}

    def room_for_state(self, members: Members) -> Iterator[tuple[Place, int]]:
        """The place and the bytes of each tensor that the first update will add."""
        copies = [state_copies(self.optimizer, group) for group in self.optimizer.param_groups]
        for slot, group in members.items():
            gradient, share = _gradient_of(slot), self.share_of(slot)
            if share and slot.flat.trainable and not self.state_of(slot):
                yield from [(gradient.place, (share.stop - share.start) * gradient.dtype.itemsize)] * copies[group]

    def forget_state(self) -> None:
        self.optimizer.state.clear()
        _covered.pop(self.optimizer, None)

    def _own_part(self, slot: Slot, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.is_floating_point() or name in COUNTERS:
            return value
        gradient = _gradient_of(slot)
        if value.shape != slot.shape or (value.ndim == 0 and self.whole_tensors):
            return value.to(gradient.dtype) if value.ndim else value
        part = value if self.whole_tensors else value.reshape(-1)[slot.piece.in_tensor]
        return copy_to(gradient.place, part.detach(), gradient.dtype)

    def _step(self, stand_ins: Mapping[Slot, Tensor], members: Members, **overrides: Any) -> None:
        optimizer = self.optimizer
        groups, state = optimizer.param_groups, optimizer.state
        saved = [{key: group[key] for key in ("params", *overrides)} for group in groups]
        for group in groups:
            group.update(params=[], **overrides)
        # Unknown optimizers may keep entries of their own beside those of the parameters.
        entries = state.items() if self.whole_tensors else ()
        optimizer.state = defaultdict(dict, {key: value for key, value in entries if not isinstance(key, Tensor)})
        for slot, stand_in in stand_ins.items():
            if slot.flat.observer and stand_in.grad is not None:
                slot.flat.observer.gradient_handed_over(slot, stand_in.grad, getattr(optimizer, "grad_scale", None))
            groups[members[slot]]["params"].append(stand_in)
            optimizer.state[stand_in] = {
                name: fetch(value).to(stand_in.device) if _is_bulky(value) or (name == "step" and overrides) else value
                for name, value in state.get(slot.param, {}).items()  # type: ignore[arg-type]
            }
        lent = {slot: dict(optimizer.state[stand_in]) for slot, stand_in in stand_ins.items()}
        try:
            optimizer.step()
        finally:
            results, optimizer.state = optimizer.state, state
            for group, before in zip(groups, saved, strict=True):
                group.update(before)
        state.update({key: value for key, value in results.items() if not isinstance(key, Tensor)})
        for slot, stand_in in stand_ins.items():
            kept, given, new = self.state_of(slot), lent[slot], results[stand_in]
            self.set_state(slot, {name: _written_back(kept.get(name), given.get(name), new[name]) for name in new})


def _written_back(kept: Any, lent: Any, new: Any) -> Any:
    """Offloaded state keeps its room, so that a step claims no more disk and locks no more memory."""
    if kept is new or not (_is_bulky(kept) and _is_bulky(new)) or (kept.shape, kept.dtype) != (new.shape, new.dtype):
        return new
    if isinstance(kept, Tensor) and (kept.device == new.device or not kept.is_cpu):
        return new
    if new is not lent or not new.is_cpu:  # Otherwise a mapping of the file was changed in place.
        fetch(kept).copy_(new)
    return kept


def _is_bulky(value: Any) -> bool:
    return isinstance(value, Filed) or (isinstance(value, Tensor) and value.ndim > 0)


class PieceUpdater(Updater):
    """Goes flat by flat, so that offloaded state streams through memory and the cast finds the masters in the cache."""

    whole_tensors = False

    def share_of(self, slot: Slot) -> slice | None:
        return slot.piece.in_tensor if slot.piece.numel else None

    def update(self, members: Members, divisor: float) -> None:
        upcoming = list(by_flat(members).values())[:0:-1]
        for slots, master in rewrite(members):
            self._prefetch(upcoming.pop() if upcoming else [])
            gradient = _gradient_of(slots[0])
            assert gradient.total is not None
            total = fetch(gradient.total).to(master.device)
            stand_ins = {slot: master[slot.piece.in_shard] for slot in slots if slot.piece.numel}
            for slot, stand_in in stand_ins.items():
                stand_in.grad = total[slot.piece.in_shard]
            if self._can_fuse(master):
                self._fused_step(stand_ins, members, torch.full((), divisor, dtype=torch.float32, device=master.device))
            else:
                total.div_(divisor)
                self._step(stand_ins, members)
            gradient.clear()

    def _can_fuse(self, master: Tensor) -> bool:
        groups = self.optimizer.param_groups
        usual = all(group.get("fused") is not False and not group.get("differentiable") for group in groups)
        has_kernel = master.dtype == torch.float32 and master.device.type in ("cpu", "cuda", "xpu")
        return usual and has_kernel and _steps_like(self.optimizer, (torch.optim.Adam, torch.optim.AdamW))

    def _fused_step(self, stand_ins: Mapping[Slot, Tensor], members: Members, divisor: Tensor) -> None:
        """Averaging, unscaling and clipping are one division, which torch's kernel folds into the update."""
        self.optimizer.grad_scale = divisor  # type: ignore[attr-defined]
        try:
            self._step(stand_ins, members, fused=True, foreach=False)
        finally:
            del self.optimizer.grad_scale  # type: ignore[attr-defined]

    def _prefetch(self, slots: list[Slot]) -> None:
        for slot in slots:
            prefetch(_gradient_of(slot).total if slot is slots[0] else None)
            for value in self.state_of(slot).values():
                prefetch(value)


class WholeUpdater(Updater):
    """Calls `step` once, and on the parameters themselves: an unknown optimizer may count calls and know them by id."""

    whole_tensors = True

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._holders: dict[Slot, int] = {}
        self._loads: dict[int, int] = defaultdict(int)
        # If not, one rank of those that share the masters runs the optimizer exactly as one process would.
        self._divided = True

    def adopt_state(self, members: Members) -> None:
        if not _steps_like(self.optimizer, (*_TENSOR_WISE, torch.optim.SparseAdam)):
            world, sharded = get_world(), any(slot.flat.group.size > 1 for slot in members)
            verdict = sharded and treats_tensors_alone(self.optimizer, world.device)
            self._divided = all(world.exchange("sharding the optimizer", verdict))
            if sharded and not self._divided:
                log.warn(
                    f"{type(self.optimizer).__name__} needs to see all parameters at once, so rank 0 keeps all of its "
                    "state and does all of its work. If it clips by a global norm, use gradient_clipping instead."
                )
        super().adopt_state(members)

    def holder_of(self, slot: Slot) -> int:
        """The index, in the group that shares the masters, of the rank that updates this parameter."""
        if not self._divided:
            return 0
        if slot not in self._holders:
            params = (param for group in self.optimizer.param_groups for param in group["params"])
            unassigned = [new for param in params if (new := slot_of(param)) and new not in self._holders]
            for new in sorted(unassigned, key=lambda new: -new.shape.numel()):
                self._holders[new] = holder = min(range(new.flat.group.size), key=self._loads.__getitem__)
                self._loads[holder] += new.shape.numel()
        return self._holders[slot]

    def share_of(self, slot: Slot) -> slice | None:
        return slice(0, slot.shape.numel()) if self.holder_of(slot) == slot.flat.group.index else None

    def update(self, members: Members, divisor: float) -> None:
        flats = by_flat(members)
        offloaded = any(flat.master_place != flat.placement.on_device for flat in flats)
        # Where that changes nothing, offloaded state passes through the device one flat at a time.
        for slots in flats.values() if offloaded and _steps_like(self.optimizer, _TENSOR_WISE) else [members]:
            self._update_at_once({slot: members[slot] for slot in slots}, divisor)

    def _update_at_once(self, members: Members, divisor: float) -> None:
        held: dict[Slot, tuple[Tensor, Tensor]] = {}
        for slots in by_flat(members).values():
            gradient = _gradient_of(slots[0])
            for slot in slots:
                weight = assemble(slot, slot.local_weight(), on=self.holder_of(slot))
                total = assemble(slot, gradient.piece(slot), on=self.holder_of(slot))
                if weight is not None and total is not None:
                    total.div_(divisor)
                    sparse = isinstance(self.optimizer, torch.optim.SparseAdam)
                    held[slot] = weight, total.to_sparse(1) if sparse else total
            gradient.clear()
        with get_world().failing_together("running the optimizer"):
            weights = self._step_on(held) if self._divided or held else {}
        held.clear()
        self._reconcile_groups()
        for slots, master in rewrite(members):
            for slot in slots:
                scatter(slot, weights.pop(slot, None), self.holder_of(slot), master[slot.piece.in_shard])

    def _step_on(self, held: Mapping[Slot, tuple[Tensor, Tensor]]) -> dict[Slot, Tensor]:
        """The new weights, given the old ones and their gradients."""
        kept, lent = {slot: dict(self.state_of(slot)) for slot in held}, {}
        with contextlib.ExitStack() as stack:
            params = {slot: stack.enter_context(slot.detached(*tensors)) for slot, tensors in held.items()}
            if self._divided:
                stack.enter_context(seeing_only(self.optimizer, set(params.values())))
            for slot, state in kept.items():
                lent[slot] = {name: fetch(v).to(slot.flat.device) for name, v in state.items() if _is_bulky(v)}
                self.state_of(slot).update(lent[slot])
            try:
                self.optimizer.step()
            except Exception as error:
                raise UsageError(f"{type(self.optimizer).__name__}.step() raised {error!r}") from error
            weights = {slot: param.data for slot, param in params.items()}
        for slot, old in kept.items():
            new = self.state_of(slot).items()
            self.set_state(slot, {name: _written_back(old.get(name), lent[slot].get(name), v) for name, v in new})
        return weights

    def _reconcile_groups(self) -> None:
        """An optimizer may write into its groups, such as a step size that it derives from all parameters."""
        groups = self.optimizer.param_groups
        kinds = float if self._divided else int | float
        mine = [{key: value for key, value in group.items() if isinstance(value, kinds)} for group in groups]
        everyone = get_world().exchange("running the optimizer", mine)
        if not self._divided:
            for group, values in zip(groups, everyone[0], strict=True):
                group.update(values)
            return
        for theirs in everyone:
            for first, other in zip(everyone[0], theirs, strict=True):
                if keys := [key for key in first.keys() & other.keys() if repr(first[key]) != repr(other[key])]:
                    raise UsageError(
                        f"{type(self.optimizer).__name__} has another {min(keys)!r} on each rank. If it computes that "
                        "from all parameters at once, it cannot be sharded: use ZeRO stage 0."
                    )


def updater_for(optimizer: Optimizer) -> Updater:
    return PieceUpdater(optimizer) if _steps_like(optimizer, _ELEMENT_WISE) else WholeUpdater(optimizer)
