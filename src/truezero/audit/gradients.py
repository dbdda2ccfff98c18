"""What the ranks' autograd produced is what reached the optimizer, once, at the right scale.

Each rank keeps books of its own, taken from autograd before the engine sees anything: signed sums of each gradient over
short stretches, in fp64. Sums are linear, so those of all ranks must add up to the sums of the owners' totals, within
what rounding or quantisation can lose. A script's own changes are booked too, so that they hide no earlier error.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from truezero import torch_private
from truezero.audit import replay
from truezero.audit.findings import Finding, Tally, module_of
from truezero.audit.sketch import digest, real, signs
from truezero.config import Settings
from truezero.sharding.backward import tracker
from truezero.sharding.registry import Slot
from truezero.sharding.window import Window
from truezero.transport import quantize
from truezero.transport.world import World

_STRETCHES = 4096
_ELEMENTS_AT_ONCE = 1 << 17
# The rows of an account: signed sums, sums of magnitudes, norms of int4's steps, the script's part of the signed sums,
# and in every column the number of terms.
_SUMS, _SIZES, _STEPS, _EDITS, _TERMS = _ROWS = range(5)
_ON_PURPOSE = "to change a gradient on purpose, use param.register_hook; to drop it, set requires_grad to False."
_MISHAPS = {
    "stranded": (
        "the engine's hook on this parameter is gone.",
        "look for code that removes hooks from parameters or swaps their tensors after initialize().",
    ),
    "taken": ("a post-accumulate hook set .grad to None.", _ON_PURPOSE),
    "changed": ("a post-accumulate hook changed or reduced .grad before the engine took it.", _ON_PURPOSE),
}


class Stretches:
    """Cuts each owner's piece of a parameter into stretches, so that a difference is laid at one rank's door."""

    def __init__(self, slot: Slot) -> None:
        flat, self._width = slot.flat, 2 if slot.flat.dtype.is_complex else 1
        self.length = max(1, -(-slot.shape.numel() * self._width // _STRETCHES))
        self.pieces = [flat.layout.piece(slot.index, peer).in_tensor for peer in range(flat.group.size)]
        counts = (-(-(piece.stop - piece.start) * self._width // self.length) for piece in self.pieces)
        self.columns = [slice(*pair) for pair in itertools.pairwise(itertools.accumulate(counts, initial=0))]

    def of_piece(self, values: Tensor) -> Tensor:
        """[signed sums and sums of magnitudes, stretch]"""
        values = real(values)
        weights = signs(self.length, values.device, torch.float64)
        # On CPU the widened values should stay in the cache.
        at_once = _ELEMENTS_AT_ONCE if values.is_cpu else _ELEMENTS_AT_ONCE << 7
        found = []
        for part in values.split(self.length * max(1, at_once // self.length)):
            rows = _in_rows(part.to(torch.float64, copy=True), self.length)
            found.append(torch.stack([rows @ weights, rows.abs_().sum(1)]))
        return torch.cat(found, dim=1)

    def of_whole(self, values: Tensor) -> Tensor:
        values = values.reshape(-1)
        return torch.cat([self.of_piece(values[piece]) for piece in self.pieces], dim=1)

    def int4_steps(self, values: Tensor) -> Tensor:
        """A step is 1/7 of the block's largest value, rounded up to bfloat16."""
        largest = _in_rows(real(values).abs(), quantize.BLOCK).amax(1).double() * (1.02 / 7)
        steps = largest.repeat_interleave(quantize.BLOCK)
        return torch.cat([_in_rows(steps[piece], self.length).norm(dim=1) for piece in self.pieces])


def _in_rows(values: Tensor, length: int) -> Tensor:
    missing = -values.numel() % length
    return (torch.nn.functional.pad(values, (0, missing)) if missing else values).view(-1, length)


class GradientCheck:
    def __init__(self, slots: Sequence[Slot], settings: Settings, world: World, window: Window, tally: Tally) -> None:
        self._slots = [slot for slot in slots if slot.flat.gradient is not None and slot.shape.numel()]
        self._settings, self._world, self._window, self._tally = settings, world, window, tally
        self._stretches = functools.cache(Stretches)
        self._accounts: dict[Slot, Tensor] = {}
        self._dropped: Counter[str] = Counter()
        # The digests of what autograd has produced and the engine has yet to take.
        self._on_the_way: dict[Slot, int] = {}
        # What this rank knows to have happened to a parameter's gradient, as a key of `_MISHAPS`.
        self._mishaps: dict[str, str] = {}
        # For each slot, after the ranks' accounts are added up: the sums that the total must have, and within what.
        self._expected: dict[Slot, tuple[Tensor, Tensor]] = {}
        self._divisor = 1.0
        self._hooks: dict[object, Any] = {}
        for slot in self._slots:
            if (param := slot.param) is not None:
                with torch_private.subclasses_off():
                    trainable, param.requires_grad = param.requires_grad, True
                    self._hooks[slot] = param.register_hook(functools.partial(self._approaching, slot))
                    param.requires_grad = trainable

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    # Keeping the books.

    @torch_private.never_compiled
    def _approaching(self, slot: Slot, gradient: Tensor | None) -> None:
        """This also runs for `torch.autograd.grad`, and before a script's later hooks. The node's own hook does not."""
        replay.forbid(f"it uses {slot.name} by a way that cannot be redirected")
        if earlier := self._hooks.pop((slot, "node"), None):
            earlier.remove()
        if node := torch_private.running_node():
            self._hooks[slot, "node"] = node.register_prehook(functools.partial(self._produced, slot))

    @torch_private.never_compiled
    def _produced(self, slot: Slot, gradients: tuple[Tensor | None]) -> None:
        if gradients[0] is not None:
            tracker.join()
            scaling, window = tracker.scaling, self._window
            share = 1 / window.length if scaling.wants_average else 1.0
            self._book(slot, gradients[0], window.loss_scale * share / scaling.applied)
            self._on_the_way[slot] = _digest(gradients[0])

    def arrived(self, slot: Slot, values: Tensor | None) -> None:
        produced = self._on_the_way.pop(slot, None)
        if produced is not None and (values is None or _digest(values) != produced):
            self._mishaps[slot.name] = "taken" if values is None else "changed"

    def _book(self, slot: Slot, values: Tensor, factor: float, *, by_script: bool = False) -> None:
        with torch_private.unobserved():
            values = values.detach() if values.layout == torch.strided else values.to_dense()
            stretches, account = self._stretches(slot), self._account(slot)
            _enter(account, stretches.of_whole(values), factor, by_script)
            if hops := self._quantized_hops(slot):
                steps = stretches.int4_steps(values) * abs(factor)
                if hops == 1:  # What a rank owns does not travel.
                    steps[stretches.columns[slot.flat.group.index]] = 0
                account[_STEPS] += steps

    def _book_piece(self, slot: Slot, piece: Tensor, factor: float) -> None:
        if self._world.rank < slot.flat.group.size:  # Replicas make the same change, which counts once.
            with torch_private.unobserved():
                stretches = self._stretches(slot)
                account = self._account(slot)[:, stretches.columns[slot.flat.group.index]]
                _enter(account, stretches.of_piece(piece).to(account.device), factor, by_script=True)

    def _account(self, slot: Slot) -> Tensor:
        if slot not in self._accounts:
            shape = len(_ROWS), self._stretches(slot).columns[-1].stop
            self._accounts[slot] = torch.zeros(shape, dtype=torch.float64, device=self._world.device)
        return self._accounts[slot]

    def dropped(self, slots: Iterable[Slot]) -> None:
        self._dropped.update(slot.name for slot in slots if self._accounts.pop(slot, None) is not None)

    def assigned(self, slot: Slot, values: Tensor | None) -> None:
        if values is not None:
            self._withdraw(slot)
            self._book(slot, values, self._window.loss_scale, by_script=True)
        elif torch_private.in_backward():
            self._mishaps[slot.name] = "taken"
        else:
            self.dropped([slot])

    def piece_set(self, slot: Slot, piece: Tensor) -> None:
        self._withdraw(slot)
        self._book_piece(slot, piece, self._world.size * self._window.loss_scale)

    def _withdraw(self, slot: Slot) -> None:
        gradient = slot.flat.gradient
        assert gradient is not None
        if slot.index in gradient.waiting:
            self._book(slot, gradient.waiting[slot.index], -1.0, by_script=True)
        self._book_piece(slot, gradient.piece(slot), -1.0)

    def digest(self) -> int | None:
        """Of all that this rank's autograd produced."""
        accounts = [self._accounts[slot][_SUMS] for slot in self._slots if slot in self._accounts]
        return digest(torch.cat(accounts)) if accounts else None

    def reached(self, slot: Slot) -> bool:
        return slot in self._expected

    def typical_size(self, slot: Slot) -> float:
        """No more than the largest element of the gradient that the optimizer got."""
        return float(self._expected[slot][0].abs().max()) / self._stretches(slot).length / self._divisor

    # Comparing them with the totals.

    def conclude(self) -> None:
        """All ranks call this, once every gradient has been reduced."""
        self._mishaps |= {slot.name: "stranded" for slot in self._on_the_way}
        known = [slot.name for slot in self._slots if slot in self._accounts or _has_total(slot)]
        reports = self._world.exchange("auditing the gradients", (known, self._mishaps, self._dropped))
        names = {name for report in reports for name in report[0]}
        slots = [slot for slot in self._slots if slot.name in names]
        if not slots:
            return
        mine = [self._account(slot) for slot in slots]
        summed = torch.cat(mine, dim=1)
        self._world.group("reduce").all_reduce(summed)()
        for slot, account in zip(slots, summed.split([each.shape[1] for each in mine], dim=1), strict=True):
            self._expected[slot] = account[_SUMS], self._bound(slot, account)
            if slot.piece.numel:
                self._check_total(slot, account, [report[1].get(slot.name) for report in reports])
            if self._world.rank == 0:
                self._note_edits(slot, account, [report[2][slot.name] for report in reports])
        self._accounts.clear()

    def _bound(self, slot: Slot, account: Tensor) -> Tensor:
        """A term may be rounded when it is scaled and when it is added, and on a narrow wire once for each rank."""
        assert slot.flat.gradient is not None
        terms, length = account[_TERMS], self._stretches(slot).length
        summing = torch.finfo(slot.flat.gradient.dtype)
        bound = terms * (summing.eps * account[_SIZES] + summing.tiny * length)
        if self._settings.communication_dtype is not None:
            wire = torch.finfo(self._settings.communication_dtype)
            bound += self._world.size * wire.eps * (account[_SIZES] + terms * wire.tiny * length)
        if hops := self._quantized_hops(slot):
            # The worst case, or where it is less, what independent errors exceed with a chance of 1e-14 (Hoeffding).
            bound += _grown(hops) * account[_STEPS] * min(hops * math.sqrt(length), 4 * math.sqrt(hops))
        return bound

    def _quantized_hops(self, slot: Slot) -> int:
        if not self._settings.zero.quantized_gradients:
            return 0
        shards, per_sum = slot.flat.group.size, 1 if self._world.node_size == self._world.size else 2
        return per_sum * (shards > 1) + (per_sum + 1) * (shards < self._world.size)

    def _check_total(self, slot: Slot, account: Tensor, mishaps: list[str | None]) -> None:
        assert slot.flat.gradient is not None
        stretches = self._stretches(slot)
        own = stretches.columns[slot.flat.group.index]
        want, bound = account[_SUMS, own], self._expected[slot][1][own]
        got = stretches.of_piece(slot.flat.gradient.piece(slot))[0].to(want.device)
        wire = self._settings.communication_dtype or slot.flat.gradient.dtype
        if not account[_SIZES].max() < torch.finfo(wire).max:  # The engine deals with an overflow.
            self._tally.counts["gradients", "not finite"] += 1
            return
        agrees = bool(((got - want).abs() <= bound).all())
        if agrees and (hops := self._quantized_hops(slot)):
            # A bias or a missing term may stay within each bound, but not within that for all stretches together.
            steps = account[_STEPS, own] * (_grown(hops) * math.sqrt(hops))
            slack = (bound - steps * min(math.sqrt(hops * stretches.length), 4)).norm()
            agrees = bool((got - want).norm() <= steps.norm() / 2 + 7 * steps.max() + slack)
        if agrees and not (slot.piece.in_tensor.start == 0 and "changed" in mishaps):
            self._tally.counts["gradients", "pieces arrived as autograd made them"] += 1
            return
        problem, cause, advice = _diagnose(got, want, bound, stretches.length, slot.piece.in_tensor.start)
        rank = next((rank for rank, mishap in enumerate(mishaps) if mishap), self._world.rank)
        self._fail(slot, problem, *_MISHAPS.get(mishaps[rank] or "", (cause, advice)), got, want, rank)

    def _note_edits(self, slot: Slot, account: Tensor, drops: list[int]) -> None:
        """A script may do with its gradients as it likes, but these changes look like leftovers from DDP."""
        after, before = account[_SUMS], account[_SUMS] - account[_EDITS]
        if account[_EDITS].any():
            self._tally.counts["gradients", "changed by the script"] += 1
            factor, ranks = float(after @ before / (before @ before)), self._world.size
            if ranks > 1 and any(math.isclose(factor, suspect, rel_tol=1e-5) for suspect in (ranks, 1 / ranks)):
                problem = f"The script multiplied this gradient by {factor:.4g}, and there are {ranks} ranks."
                self._warn(slot, problem, "the script sums or averages over the ranks a second time.", None)
        if min(drops) != max(drops):
            problem = "The script cleared this gradient on some ranks only."
            self._warn(slot, problem, "zero_grad() or .grad = None under a condition.", drops.index(max(drops)))

    # Comparing them with what the optimizer gets.

    def expect_update(self, members: Iterable[Slot]) -> None:
        """All ranks call this. Works out anew what the totals are to be divided by."""
        self._divisor = self._world.size * self._window.loss_scale
        if self._slots and (limit := self._settings.gradient_clipping):
            pieces = (slot.flat.gradient.piece(slot) for slot in members if slot.flat.gradient and _has_total(slot))
            parts = (part for piece in pieces for part in real(piece).split(_ELEMENTS_AT_ONCE))
            mine = sum(float(torch.linalg.vector_norm(part, dtype=torch.float64)) ** 2 for part in parts)
            one_replica = self._world.exchange("auditing the gradients", mine)[: self._slots[0].flat.group.size]
            self._divisor *= max(1.0, (math.sqrt(sum(one_replica)) / self._divisor + 1e-6) / limit)

    def handed_over(self, slot: Slot, values: Tensor, divisor: Tensor | None) -> None:
        if slot not in self._expected:
            return
        stretches, (want, bound) = self._stretches(slot), self._expected[slot]
        values = values.to_dense()
        if values.numel() == slot.shape.numel():
            found = stretches.of_whole(values)
        else:
            own = stretches.columns[slot.flat.group.index]
            found, want, bound = stretches.of_piece(values), want[own], bound[own]
        got, sizes = found.to(want.device) * (self._divisor / (1.0 if divisor is None else float(divisor)))
        # The engine forms the norm for clipping in fp32, from long sums.
        precision = torch.finfo(torch.float32)
        bound = bound + 2 * precision.eps * sizes + precision.tiny * stretches.length * self._divisor
        bound += 1e-3 * want.abs() * bool(self._settings.gradient_clipping)
        if want.isfinite().all() and not ((got - want).abs() <= bound).all():
            problem = _diagnose(got, want, bound, stretches.length, None)[0]
            cause = "the sum was right, but it was averaged, unscaled or clipped wrongly, or damaged on the last way."
            advice = "resume from the last checkpoint, since this update has been made. Test this device."
            self._fail(slot, f"As the optimizer got it: {problem}", cause, advice, got, want, self._world.rank)

    def _fail(self, slot: Slot, problem: str, cause: str, advice: str, got: Tensor, want: Tensor, rank: int) -> None:
        size = float((got - want).abs().max()) / self._world.size / self._window.loss_scale
        problem += f" The difference is {size:.3g}."
        self._tally.findings.append(
            Finding("gradients", problem, cause, advice, module_of(slot.name), slot.name, rank, size)
        )

    def _warn(self, slot: Slot, problem: str, cause: str, rank: int | None) -> None:
        advice = "remove that code unless it is meant. The engine averages and clears gradients itself."
        self._tally.findings.append(
            Finding("gradients", problem, cause, advice, module_of(slot.name), slot.name, rank, severity="warning")
        )


def _enter(account: Tensor, sums: Tensor, factor: float, by_script: bool) -> None:
    account[_SUMS].add_(sums[0], alpha=factor)
    account[_SIZES].add_(sums[1], alpha=abs(factor))
    if by_script:
        account[_EDITS].add_(sums[0], alpha=factor)
    account[_TERMS] += 1


def _grown(hops: int) -> float:
    """Each hop's error may enlarge the next one's step by a seventh."""
    return (8 / 7) ** (hops - 1)


def _has_total(slot: Slot) -> bool:
    return slot.flat.gradient is not None and slot.index in slot.flat.gradient.present


def _digest(gradient: Tensor) -> int:
    with torch_private.unobserved():
        return digest(gradient.to_dense())


def _diagnose(got: Tensor, want: Tensor, bound: Tensor, length: int, start: int | None) -> tuple[str, str, str]:
    """The problem, its likely cause and the advice, from the shape of the difference."""
    wrong = (~((got - want).abs() <= bound)).nonzero().view(-1)
    advice = "run again, and with another transport or ZeRO stage. If it recurs on this rank, test its device and link."
    factor = float(got @ want / (want @ want))
    if not got.any():
        return "No gradient reached the reduction.", "it was lost between autograd and the sum over ranks.", advice
    if len(wrong) <= max(1, len(got) // 8):
        near = start is not None and len(wrong)
        place = f", first at or soon after element {(start or 0) + int(wrong[0]) * length}" if near else ""
        cause = "damage in memory, or in transit from any rank to this one, which owns these values."
        return f"A few values of the gradient are not what autograd produced{place}.", cause, advice
    if math.isfinite(factor) and ((got - factor * want).abs() <= bound * max(1.0, abs(factor))).all():
        cause = "it was reduced or scaled twice, or not at all."
        return f"The gradient is {factor:.4g} times what autograd produced.", cause, advice
    cause = "the part of one rank or micro-batch is missing, doubled or replaced."
    return "The gradient is not the sum of what the ranks' autograd produced.", cause, advice
