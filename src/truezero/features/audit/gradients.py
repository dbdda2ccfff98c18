"""Checks that the gradients autograd produced on all ranks reach the optimizer once, at the right scale.

Each rank keeps an *account* per parameter, taken from autograd before the engine sees it: signed sums of the gradient
over short slices (*stretches*), in fp64. Sums are linear, so all ranks' must add up to those of the gradient shards,
within what rounding or quantisation can lose. A script's edits are recorded too, so they hide no earlier error.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from truezero import torch_private
from truezero.config import Settings
from truezero.core.flat_param import ParamInfo
from truezero.core.pieces import cut_expert_shard
from truezero.core.runtime import runtime
from truezero.core.step_state import StepState
from truezero.distributed import quantize
from truezero.distributed.mesh import DATA_PARALLEL, Mesh
from truezero.features.audit import replay
from truezero.features.audit.findings import Tally
from truezero.features.audit.sketch import digest, real, signs
from truezero.transforms.base.transform import is_proving

_STRETCHES = 4096
_ELEMENTS_AT_ONCE = 1 << 17
# The engine forms the norm for clipping in fp32, from long sums.
_NORM_ERROR = 1e-3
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
    """Cuts each rank's piece of a parameter into short slices, so that a difference can be traced to one rank."""

    def __init__(self, info: ParamInfo) -> None:
        flat, self._width = info.flat, 2 if info.flat.dtype.is_complex else 1
        self.length = max(1, -(-info.shape.numel() * self._width // _STRETCHES))
        self.pieces = [flat.layout.piece(info.index, peer).in_tensor for peer in range(flat.shard_group.size)]
        counts = (-(-(piece.stop - piece.start) * self._width // self.length) for piece in self.pieces)
        self.columns = [slice(*pair) for pair in itertools.pairwise(itertools.accumulate(counts, initial=0))]

    def of_piece(self, values: Tensor) -> Tensor:
        """Shape [2, stretches]: the signed sum and the sum of magnitudes of each stretch."""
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
        """The norm of int4's step sizes in each stretch. A step is 1/7 of its block's maximum, rounded to bf16."""
        largest = _in_rows(real(values).abs(), quantize.BLOCK).amax(1).double() * (1.02 / 7)
        steps = largest.repeat_interleave(quantize.BLOCK)
        return torch.cat([_in_rows(steps[piece], self.length).norm(dim=1) for piece in self.pieces])


def _in_rows(values: Tensor, length: int) -> Tensor:
    missing = -values.numel() % length
    return (torch.nn.functional.pad(values, (0, missing)) if missing else values).view(-1, length)


class GradientCheck:
    def __init__(
        self, infos: Sequence[ParamInfo], settings: Settings, mesh: Mesh, step_state: StepState, tally: Tally
    ) -> None:
        self._infos = [info for info in infos if info.flat.takes_grads and info.shape.numel()]
        self._settings, self._world, self._step_state, self._tally = settings, mesh.world, step_state, tally
        self._mesh = mesh
        self._stretches = functools.cache(Stretches)
        self._accounts: dict[ParamInfo, Tensor] = {}
        # The accounts of backward passes inside a loss. They wait for the factor of the pass that follows.
        self._provisional: dict[ParamInfo, Tensor] = {}
        self._dropped: Counter[str] = Counter()
        # The digests of what autograd has produced and the engine has yet to take.
        self._on_the_way: dict[ParamInfo, int] = {}
        # What this rank knows to have happened to a parameter's gradient, as a key of `_MISHAPS`.
        self._mishaps: dict[str, str] = {}
        # Once the ranks' accounts are added up: the sums that each reduced gradient must have, and within what.
        self._expected: dict[ParamInfo, tuple[Tensor, Tensor]] = {}
        self._divisor = self._unclipped_divisor = 1.0
        self._norm = 0.0
        # Failures for `conclude_update` to report. A device hands gradients over even if it then skips the update.
        self._wrongly_handed: list[Callable[[], None]] = []
        self._hooks: dict[object, Any] = {}
        for info in self._infos:
            if (param := info.param) is not None:
                with torch_private.subclasses_off():
                    trainable, param.requires_grad = param.requires_grad, True
                    self._hooks[info] = Tensor.register_hook(param, functools.partial(self._approaching, info))
                    param.requires_grad = trainable

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def backward_ending(self) -> None:
        if not runtime.backward.scaling.is_inside_loss:
            self._adopt_early(self._infos)
            for info in list(self._provisional):
                self._adopt(info, average=runtime.backward.scaling.wants_average)

    # Recording this rank's gradients.

    @torch_private.never_compiled
    def _approaching(self, info: ParamInfo, gradient: Tensor | None) -> None:
        """Hook the AccumulateGrad node, which unlike this hook skips `autograd.grad` and follows a script's hooks."""
        replay.forbid(f"it uses {info.name} by a way that cannot be redirected")
        if earlier := self._hooks.pop((info, "node"), None):
            earlier.remove()
        if node := torch_private.running_node():
            self._hooks[info, "node"] = node.register_prehook(functools.partial(self._produced, info))

    @torch_private.never_compiled
    def _produced(self, info: ParamInfo, gradients: tuple[Tensor | None]) -> None:
        if gradients[0] is not None and not is_proving():
            runtime.backward.join()
            scaling, step_state = runtime.backward.scaling, self._step_state
            waits = scaling.is_inside_loss and step_state.length > 1
            share = 1 / step_state.length if scaling.wants_average and not waits else 1.0
            self._adopt_early([info])
            self._book(info, gradients[0], step_state.loss_scale * share / scaling.applied, provisional=waits)
            self._on_the_way[info] = _digest(gradients[0])

    def expert_shard_produced(self, info: ParamInfo, values: Tensor) -> None:
        scaling, step_state, stretches = runtime.backward.scaling, self._step_state, self._stretches(info)
        factor = step_state.loss_scale / (step_state.length if scaling.wants_average else 1) / scaling.applied
        for peer, piece in cut_expert_shard(info, values).items():
            _enter(self._account(info)[:, stretches.columns[peer]], stretches.of_piece(piece), factor, by_script=False)

    def _adopt(self, info: ParamInfo, *, average: bool) -> None:
        with torch_private.unobserved():
            waiting = self._provisional.pop(info)
            waiting[:_TERMS] /= self._step_state.length if average else 1
            waiting[_TERMS] += 1
            self._account(info).add_(waiting)

    def _adopt_early(self, infos: Iterable[ParamInfo]) -> None:
        """If the script reads a gradient or steps before another pass has followed, the engine takes the average."""
        for info in infos:
            if info in self._provisional and info.index not in info.flat.grad.provisional:
                self._adopt(info, average=True)

    def arrived(self, info: ParamInfo, values: Tensor | None) -> None:
        produced = self._on_the_way.pop(info, None)
        if produced is not None and (values is None or _digest(values) != produced):
            self._mishaps[info.name] = "taken" if values is None else "changed"

    def _book(
        self, info: ParamInfo, values: Tensor, factor: float, *, by_script: bool = False, provisional: bool = False
    ) -> None:
        with torch_private.unobserved():
            values = values.detach() if values.layout == torch.strided else values.to_dense()
            stretches, account = self._stretches(info), self._account(info, provisional=provisional)
            _enter(account, stretches.of_whole(values), factor, by_script)
            if hops := self._quantized_hops(info):
                steps = stretches.int4_steps(values) * abs(factor)
                if hops == 1:  # What a rank owns does not travel.
                    steps[stretches.columns[info.flat.shard_group.index]] = 0
                account[_STEPS] += steps

    def _book_piece(self, info: ParamInfo, piece: Tensor, factor: float) -> None:
        if info.flat.replica_group.index == 0:  # Replicas make the same change, which counts once.
            with torch_private.unobserved():
                stretches = self._stretches(info)
                account = self._account(info)[:, stretches.columns[info.flat.shard_group.index]]
                _enter(account, stretches.of_piece(piece).to(account.device), factor, by_script=True)

    def _account(self, info: ParamInfo, *, provisional: bool = False) -> Tensor:
        accounts = self._provisional if provisional else self._accounts
        if info not in accounts:
            shape = len(_ROWS), self._stretches(info).columns[-1].stop
            accounts[info] = torch.zeros(shape, dtype=torch.float64, device=self._world.device)
        return accounts[info]

    def dropped(self, infos: Iterable[ParamInfo]) -> None:
        for info in infos:
            found = [accounts.pop(info) for accounts in (self._accounts, self._provisional) if info in accounts]
            self._dropped[info.name] += bool(found)

    def assigned(self, info: ParamInfo, values: Tensor | None) -> None:
        if values is not None:
            self._withdraw(info)
            self._provisional.pop(info, None)
            self._book(info, values, self._step_state.loss_scale, by_script=True)
        elif torch_private.in_backward():
            self._mishaps[info.name] = "taken"
        else:
            self.dropped([info])

    def piece_set(self, info: ParamInfo, piece: Tensor) -> None:
        self._withdraw(info)
        self._provisional.pop(info, None)
        self._book_piece(info, piece, info.flat.grad.divisor)

    def _withdraw(self, info: ParamInfo) -> None:
        self._adopt_early([info])
        gradient = info.flat.grad
        if info.index in gradient.unreduced_grads:
            self._book(info, gradient.unreduced_grads[info.index], -1.0, by_script=True)
        self._book_piece(info, gradient.piece(info.index), -1.0)

    def digest(self) -> int | None:
        """A digest of all the gradients that this rank's autograd produced."""
        accounts = [self._accounts[info][_SUMS] for info in self._infos if info in self._accounts]
        return digest(torch.cat(accounts)) if accounts else None

    def reached(self, info: ParamInfo) -> bool:
        return info in self._expected

    def typical_size(self, info: ParamInfo) -> float:
        """A lower bound on the largest magnitude in the gradient that the optimizer got."""
        return float(self._expected[info][0].abs().max()) / self._stretches(info).length / self._divisor

    # Comparing the accounts with the reduced gradients.

    def conclude(self) -> None:
        """All ranks call this, once every gradient has been reduced."""
        self._adopt_early(self._infos)
        self._mishaps |= {info.name: "stranded" for info in self._on_the_way}
        known = [info.name for info in self._infos if info in self._accounts or is_reduced(info)]
        reports = runtime.all_gather_object("auditing the gradients", (known, self._mishaps, self._dropped))
        names = {name for report in reports for name in report[0]}
        infos = [info for info in self._infos if info.name in names]
        if not infos:
            return
        mine = [self._account(info) for info in infos]
        summed = torch.cat(mine, dim=1)
        self._mesh.group(DATA_PARALLEL, "reduce").all_reduce(summed)()
        for info, account in zip(infos, summed.split([each.shape[1] for each in mine], dim=1), strict=True):
            self._expected[info] = account[_SUMS], self._bound(info, account)
            if info.piece.numel:
                self._check_reduced(info, account, [report[1].get(info.name) for report in reports])
            if self._world.rank == 0:
                self._note_edits(info, account, [report[2][info.name] for report in reports])
        self._accounts.clear()

    def _bound(self, info: ParamInfo, account: Tensor) -> Tensor:
        """The error allowed: a term is rounded when scaled, when added, and once per rank in a narrow reduce dtype."""
        terms, length = account[_TERMS], self._stretches(info).length
        summing = torch.finfo(info.flat.grad.dtype)
        bound = terms * (summing.eps * account[_SIZES] + summing.tiny * length)
        if self._settings.communication_dtype is not None:
            sent_as = torch.finfo(self._settings.communication_dtype)
            bound += self._world.size * sent_as.eps * (account[_SIZES] + terms * sent_as.tiny * length)
        if hops := self._quantized_hops(info):
            # The worst case, or where it is less, what independent errors exceed with a chance of 1e-14 (Hoeffding).
            bound += _grown(hops) * account[_STEPS] * min(hops * math.sqrt(length), 4 * math.sqrt(hops))
        return bound

    def _quantized_hops(self, info: ParamInfo) -> int:
        if not self._settings.zero.quantized_gradients or info.flat.placement.is_expert_parallel:
            return 0
        shards, per_sum = info.flat.shard_group.size, 1 if self._world.node_size == self._world.size else 2
        return per_sum * (shards > 1) + (per_sum + 1) * (info.flat.replica_group.size > 1)

    def _check_reduced(self, info: ParamInfo, account: Tensor, mishaps: list[str | None]) -> None:
        stretches = self._stretches(info)
        own = stretches.columns[info.flat.shard_group.index]
        want, bound = account[_SUMS, own], self._expected[info][1][own]
        got = stretches.of_piece(info.flat.grad.piece(info.index))[0].to(want.device)
        sent_as = self._settings.communication_dtype or info.flat.grad.dtype
        if not account[_SIZES].max() < torch.finfo(sent_as).max:  # The engine deals with an overflow.
            self._tally.skip("gradients", "not finite", [info.name])
            return
        agrees = bool(((got - want).abs() <= bound).all())
        if agrees and (hops := self._quantized_hops(info)):
            # A bias or a missing term may stay within each bound, but not within that for all stretches together.
            steps = account[_STEPS, own] * (_grown(hops) * math.sqrt(hops))
            slack = (bound - steps * min(math.sqrt(hops * stretches.length), 4)).norm()
            agrees = bool((got - want).norm() <= steps.norm() / 2 + 7 * steps.max() + slack)
        if agrees and not (info.piece.in_tensor.start == 0 and "changed" in mishaps):
            self._tally.counts["gradients", "pieces arrived as autograd made them"] += 1
            return
        problem, cause, advice = _diagnose(got, want, bound, stretches.length, info.piece.in_tensor.start)
        rank = next((rank for rank, mishap in enumerate(mishaps) if mishap), self._world.rank)
        self._fail(info, problem, *_MISHAPS.get(mishaps[rank] or "", (cause, advice)), got, want, rank)

    def _note_edits(self, info: ParamInfo, account: Tensor, drops: list[int]) -> None:
        """Warn of gradient edits that look left over from DDP: scaling by the world size, or clearing on some ranks."""
        after, before = account[_SUMS], account[_SUMS] - account[_EDITS]
        if account[_EDITS].any():
            self._tally.counts["gradients", "changed by the script"] += 1
            factor, ranks = float(after @ before / (before @ before)), self._mesh.data_parallel_size
            if ranks > 1 and any(math.isclose(factor, suspect, rel_tol=1e-5) for suspect in (ranks, 1 / ranks)):
                problem = f"The script multiplied this gradient by {factor:.4g}, and there are {ranks} ranks."
                self._warn(info, problem, "the script sums or averages over the ranks a second time.", None)
        if min(drops) != max(drops):
            problem = "The script cleared this gradient on some ranks only."
            self._warn(info, problem, "zero_grad() or .grad = None under a condition.", drops.index(max(drops)))

    # Comparing the accounts with what the optimizer gets.

    def expect_update(self, members: Iterable[ParamInfo]) -> None:
        """All ranks call this. Works out anew what the reduced gradients are to be divided by."""
        losses = self._world.size // self._settings.sequence_parallel_size
        self._unclipped_divisor = losses * self._step_state.loss_scale
        if self._infos and self._settings.gradient_clipping:
            counted = (info for info in members if is_reduced(info) and info.flat.replica_group.index == 0)
            pieces = (info.flat.grad.piece(info.index) for info in counted)
            parts = (part for piece in pieces for part in real(piece).split(_ELEMENTS_AT_ONCE))
            mine = sum(float(torch.linalg.vector_norm(part, dtype=torch.float64)) ** 2 for part in parts)
            squares = runtime.all_gather_object("auditing the gradients", mine)
            self._norm = math.sqrt(sum(squares)) / self._unclipped_divisor
        self._divisor = self.divisor()

    def divisor(self, engines_norm: float | None = None) -> float:
        """What averages, unscales and clips the reduced gradients.

        The engine's norm is taken if it is the audit's but for rounding, which Muon's bf16 would magnify.
        """
        norm, limit = self._norm, self._settings.gradient_clipping
        if engines_norm is not None and math.isclose(engines_norm, norm, rel_tol=_NORM_ERROR):
            norm = engines_norm
        return self._unclipped_divisor * (max(1.0, (norm + 1e-6) / limit) if limit else 1.0)

    def handed_over(self, info: ParamInfo, values: Tensor, divisor: Tensor | None) -> None:
        if info not in self._expected:
            return
        stretches, (want, bound) = self._stretches(info), self._expected[info]
        values = values.to_dense()
        if values.numel() == info.shape.numel():
            found = stretches.of_whole(values)
        else:
            own = stretches.columns[info.flat.shard_group.index]
            found, want, bound = stretches.of_piece(values), want[own], bound[own]
        got, sizes = found.to(want.device) * (self._divisor / (1.0 if divisor is None else float(divisor)))
        precision = torch.finfo(torch.float32)
        bound = bound + 2 * precision.eps * sizes + precision.tiny * stretches.length * self._divisor
        bound += _NORM_ERROR * want.abs() * bool(self._settings.gradient_clipping)
        if want.isfinite().all() and not ((got - want).abs() <= bound).all():
            problem = _diagnose(got, want, bound, stretches.length, None)[0]
            cause = "the sum was right, but it was averaged, unscaled or clipped wrongly, or damaged on the last way."
            advice = "resume from the last checkpoint, since this update has been made. Test this device."
            failure = info, f"As the optimizer got it: {problem}", cause, advice, got, want, self._world.rank
            self._wrongly_handed.append(lambda: self._fail(*failure))

    def conclude_update(self) -> None:
        """Call this after an update that was not skipped."""
        for fail in self._wrongly_handed:
            fail()

    def _fail(
        self, info: ParamInfo, problem: str, cause: str, advice: str, got: Tensor, want: Tensor, rank: int
    ) -> None:
        size = float((got - want).abs().max()) / info.flat.grad.divisor
        problem += f" The difference is {size:.3g}."
        self._tally.report("gradients", info, problem, cause, advice, rank, size)

    def _warn(self, info: ParamInfo, problem: str, cause: str, rank: int | None) -> None:
        advice = "remove that code unless it is meant. The engine averages and clears gradients itself."
        self._tally.report("gradients", info, problem, cause, advice, rank)


def _enter(account: Tensor, sums: Tensor, factor: float, by_script: bool) -> None:
    account[_SUMS].add_(sums[0], alpha=factor)
    account[_SIZES].add_(sums[1], alpha=abs(factor))
    if by_script:
        account[_EDITS].add_(sums[0], alpha=factor)
    account[_TERMS] += 1


def _grown(hops: int) -> float:
    """How much int4's step can grow over `hops` hops. Each hop's error may enlarge the next step by a seventh."""
    return (8 / 7) ** (hops - 1)


def is_reduced(info: ParamInfo) -> bool:
    return info.flat.takes_grads and info.index in info.flat.grad.present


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
