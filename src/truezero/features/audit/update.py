"""Checks, on a sample of parameters, that the update is the one that the user's optimizer makes in one process.

Before the update, the sample's whole masters, state and summed gradients are put together, and the optimizer is copied.
Afterwards the copy takes a step on those plain tensors, and each rank compares what it keeps with the result.
"""

import contextlib
import copy
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from truezero import torch_private
from truezero.core.flat_param import ParamInfo
from truezero.core.pieces import assemble, whole_master
from truezero.core.reads import Read, read_whole
from truezero.core.runtime import info_of, runtime
from truezero.core.storage import fetch, is_bulky
from truezero.features.audit.findings import Tally, Uncheckable
from truezero.features.audit.gradients import is_reduced
from truezero.features.audit.sketch import digest, has_values, real, rounding_bound, tame, tensors_of
from truezero.optim.kinds import ELEMENT_WISE, KNOWN_WHOLE, is_patched, steps_like
from truezero.optim.sharded import ShardedOptimizer
from truezero.optim.updates import Members, Updater
from truezero.optim.whole import given_to_sparse_adam, sparse_tables
from truezero.optim.wrapped import all_groups, family, seeing_only
from truezero.transforms.base.snapshot import Snapshot

_MOST_ELEMENTS = 1 << 22
_MOST_PARAMETERS = 32
# Eight roundings of an fp32 gradient.
_SHAKE = 2.0**-20
_KNOWN = ELEMENT_WISE + KNOWN_WHOLE
# The key of the master among those of a parameter's state.
_WEIGHT = ""

# For each parameter, its master and each tensor or number of its state.
_Values = dict[ParamInfo, dict[str, Tensor]]


def choose_sample(members: Members, step: int) -> list[ParamInfo]:
    """The same on all ranks: any one parameter, then one of each other group, then more, as long as there is room."""
    shuffled = [info for info in members if info.shape.numel() <= _MOST_ELEMENTS]
    random.Random(step).shuffle(shuffled)
    chosen: set[ParamInfo] = set()
    groups, room = set(), _MOST_ELEMENTS
    for new_groups_only in (True, False):
        for info in shuffled:
            is_wanted = info not in chosen and not (new_groups_only and members[info] in groups)
            if is_wanted and info.shape.numel() <= room and len(chosen) < _MOST_PARAMETERS:
                chosen.add(info)
                groups.add(members[info])
                room -= info.shape.numel()
    return [info for info in members if info in chosen]


class UpdateCheck:
    """All ranks make one just before an update, and call `conclude` after it. Only those two communicate."""

    def __init__(self, optimizer: ShardedOptimizer, step: int, tally: Tally) -> None:
        self._updater, self._tally = optimizer.updater, tally
        self._sample = self._choose(optimizer.members(), step)
        self._reference: _Reference | None = None
        weights, summed, states = {}, {}, {}
        for info in self._sample:
            weight, state = whole_master(info), self._whole_state(info)
            gradient = assemble(info, info.flat.grad.piece(info.index)) if is_reduced(info) else None
            if self._updater.state.keeps(info):
                weights[info], states[info] = weight.to(self._device(info), info.flat.grad.dtype), state
                if gradient is not None:
                    summed[info] = gradient.to(self._device(info))
        self._kept = list(weights)
        if self._kept:
            with self._tally.skipping_on_error("update", (info.name for info in self._kept)):
                self._reference = _Reference(self._updater, optimizer.module, weights, summed, states)

    def _choose(self, members: Members, step: int) -> list[ParamInfo]:
        trained = {info: at for info, at in members.items() if is_reduced(info) or info.was_trained}
        if any(info.flat.placement.narrow_master for info in members):
            reason, sample = "16-bit masters round the update", list[ParamInfo]()
        elif self._updater.replicated:
            fits = sum(info.shape.numel() for info in members) <= _MOST_ELEMENTS
            reason, sample = "the optimizer needs all at once", list(members) if fits else []
        else:
            too_large = [info for info in trained if info.shape.numel() > _MOST_ELEMENTS]
            self._skip("too large", too_large)
            trained = {info: at for info, at in trained.items() if info.shape.numel() <= _MOST_ELEMENTS}
            reason, sample = "outside this step's sample", choose_sample(trained, step)
        self._skip(reason, trained.keys() - sample)
        return sample

    def _skip(self, reason: str, infos: Iterable[ParamInfo]) -> None:
        self._tally.skip("update", reason, (info.name for info in infos))

    def _device(self, info: ParamInfo) -> torch.device:
        """Where the engine's update runs, since another device rounds otherwise."""
        return info.flat.device if self._updater.whole_tensors else info.flat.grad.tier.device

    def _whole_state(self, info: ParamInfo) -> dict[str, Any]:
        state, device = dict(info.state.values), self._device(info)
        if self._updater.whole_tensors:
            return {key: fetch(each).to(device, copy=True) if is_bulky(each) else each for key, each in state.items()}
        for key, spec in sorted(info.state.specs.items()):
            if (whole := read_whole(info, Read(info.index, "state", key))) is not None:
                state[key] = whole.to("cpu" if spec.on_host else device)
        return state

    def conclude(self, divisor: float | None) -> None:
        """`divisor` turns the summed gradients into those of one process, clipped. None is for a skipped update."""
        masters = {info: whole_master(info) for info in self._sample}
        if self._reference:
            with self._tally.skipping_on_error("update", (info.name for info in self._kept)):
                if divisor is None:
                    self._compare_skipped(self._reference.before, masters)
                else:
                    self._compare(self._reference, masters, divisor)

    def _compare_skipped(self, before: _Values, masters: Mapping[ParamInfo, Tensor]) -> None:
        """On a device the optimizer runs even after an overflow, and its kernel must change nothing."""
        for info in self._kept:
            if wrong := self._differences(info, self._found(info, masters[info]), before[info], before[info], []):
                self._fail(info, wrong)
            else:
                self._tally.counts["update", "sampled pieces are unchanged after an overflow"] += 1

    def _compare(self, reference: "_Reference", masters: Mapping[ParamInfo, Tensor], divisor: float) -> None:
        want = reference.step(divisor)
        reference.require_repeatable(divisor, want)
        shaken: list[_Values] = []
        for info in self._kept:
            got, before = self._found(info, masters[info]), reference.before[info]
            wrong = self._differences(info, got, want[info], before, [])
            if wrong:
                # A sign, or a division by a sum that has cancelled, magnifies rounding. This shows by how much.
                shaken = shaken or [reference.step(divisor * (1 + sign * _SHAKE)) for sign in (1, -1)]
                wrong = self._differences(info, got, want[info], before, [each[info] for each in shaken])
            if wrong:
                self._fail(info, wrong)
            else:
                self._tally.counts["update", "sampled pieces match a plain step"] += 1

    def _found(self, info: ParamInfo, master: Tensor) -> dict[str, Tensor]:
        state = {key: fetch(value) if is_bulky(value) else value for key, value in info.state.values.items()}
        with self._updater.state.in_tables({info: state}):
            return {_WEIGHT: master, **_state_of(self._updater.optimizer, info.param)}

    def _differences(
        self,
        info: ParamInfo,
        got: Mapping[str, Tensor],
        want: Mapping[str, Tensor],
        before: Mapping[str, Tensor],
        shaken: Sequence[Mapping[str, Tensor]],
    ) -> dict[str, float]:
        """By key, each difference that rounding does not explain, as a share of the largest change."""
        wrong = dict.fromkeys(sorted(got.keys() ^ want.keys()), float("inf"))
        # Elsewhere this rank has computed only its own piece.
        is_owner = self._updater.whole_tensors and not self._updater.replicated
        for key in (key for key in want if key in got):
            is_cut = key in info.state.specs and info.state.specs[key].is_cut
            part = info.piece.in_tensor if is_cut or (key == _WEIGHT and not is_owner) else slice(None)
            found = got[key] if is_cut else got[key].reshape(-1)[part]
            if size := _difference(found, part, want[key], before.get(key), [each.get(key) for each in shaken]):
                wrong[key] = size
        return wrong

    def _fail(self, info: ParamInfo, wrong: Mapping[str, float]) -> None:
        names, size = ", ".join(key or "the weight" for key in wrong), next(iter(wrong.values()))
        problem = (
            f"The update left other values than {type(self._updater.optimizer).__name__} does in one process, in "
            f"{names}. The difference is {size:.3g} of the largest change."
        )
        if _WEIGHT not in wrong:
            cause = "the optimizer's state was not written back, or was written to another place."
        elif len(wrong) == 1:
            cause = "another learning rate or weight decay was used, or the new weight was not written back."
        else:
            cause = "the update was skipped or made twice, or from another gradient or state."
        advice = "resume from the last checkpoint, since this update has been made. Try ZeRO stage 0 without offload."
        self._tally.report("update", info, problem, cause, advice, runtime.world.rank, size)


class _Reference:
    """The user's optimizer and the sample as they were before the update. Each `step` starts from there."""

    def __init__(
        self,
        updater: Updater,
        model: nn.Module,
        weights: Mapping[ParamInfo, Tensor],
        summed: Mapping[ParamInfo, Tensor],
        states: dict[ParamInfo, dict[str, Any]],
    ) -> None:
        original = updater.optimizer
        _require_copyable(original)
        self._summed, self._sees_all, self._is_known = summed, updater.replicated, steps_like(original, _KNOWN)
        self._sparse = sparse_tables(original, model) | given_to_sparse_adam(original)
        self._params = {
            info: nn.Parameter(weights[info], getattr(info.param, "requires_grad", False)) for info in weights
        }
        with updater.state.in_tables(states):
            self._optimizer = _copy_of(original, {info.param: param for info, param in self._params.items()})  # type: ignore[misc]
        for name in ("train", "eval", "load_state_dict"):  # The engine's, which would change the real optimizer.
            vars(self._optimizer).pop(name, None)
        self.before = _values(self._optimizer, self._params)
        # A copy shares closures, globals and class attributes with the original, and must not change them again.
        self._shared = None if self._is_known else _snapshot(self._optimizer, self._params)
        tensors = tensors_of(self._shared) if self._shared else []
        if any(map(info_of, tensors)):
            raise Uncheckable("the optimizer refers to the model")
        self._digests = [(tensor, digest(tensor)) for tensor in tensors]

    def step(self, divisor: float) -> _Values:
        if self._shared and self._shared.has_drawn():
            raise Uncheckable("the optimizer draws random numbers")
        if self._shared and (self._shared.has_changed() or any(digest(each) != old for each, old in self._digests)):
            raise Uncheckable("the optimizer keeps state outside itself")
        params = {info: nn.Parameter(old.detach().clone(), old.requires_grad) for info, old in self._params.items()}
        optimizer = _copy_of(self._optimizer, {self._params[info]: param for info, param in params.items()})
        for info, summed in self._summed.items():
            params[info].grad = (summed / divisor).to_sparse(1) if id(info.param) in self._sparse else summed / divisor
        with contextlib.ExitStack() as stack:
            if not self._sees_all:
                stack.enter_context(seeing_only(optimizer, set(params.values())))
            if snapshot := None if self._is_known else _snapshot(optimizer, params):
                stack.callback(snapshot.restore)
            with torch_private.as_in_a_script():
                optimizer.step()
            if snapshot and snapshot.has_drawn():
                raise Uncheckable("the optimizer draws random numbers")
            return _values(optimizer, params)

    def require_repeatable(self, divisor: float, first: _Values) -> None:
        if not self._is_known and _digests(self.step(divisor)) != _digests(first):
            raise Uncheckable("the optimizer is not deterministic")


def _require_copyable(optimizer: Optimizer) -> None:
    attributes = [pair for each in family(optimizer).values() for pair in vars(each).items()]
    if any(map(is_patched, family(optimizer).values())):
        raise Uncheckable("the optimizer has a replaced step")
    if any(isinstance(value, nn.Module) for _, value in attributes):
        raise Uncheckable("the optimizer refers to the model")
    # They may change the update, and a copy must not run them. The outermost optimizer's run outside the update.
    has_hooks = any(value for name, value in attributes if name.endswith(("step_pre_hooks", "step_post_hooks")))
    for register in (register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        with register(lambda *_: None) as handle:
            has_hooks |= len(handle.hooks_dict_ref() or ()) > 1
    if has_hooks:
        raise Uncheckable("the optimizer runs global or inner step hooks")


def _snapshot(optimizer: Optimizer, params: Mapping[ParamInfo, Tensor]) -> Snapshot:
    members = family(optimizer).values()
    classes = [kind for each in members for kind in type(each).__mro__]
    return Snapshot(
        (), (*map(vars, members), *classes, *map(vars, params.values())), runtime.world.device, exhaustive=True
    )


def _values(optimizer: Optimizer, params: Mapping[ParamInfo, Tensor]) -> _Values:
    return {info: {_WEIGHT: param.detach(), **_state_of(optimizer, param)} for info, param in params.items()}


def _state_of(optimizer: Optimizer, param: Any) -> dict[str, Tensor]:
    """Its plain tensors and numbers, also in wrapped optimizers. Other state shows only through the weight."""
    return {
        f"{path}{key}": torch.as_tensor(value)
        for path, each in family(optimizer).items()
        for key, value in each.state.get(param, {}).items()
        if has_values(value) or type(value) in (int, float)
    }


def _digests(values: _Values) -> list[int]:
    return [digest(tensor) for of_parameter in values.values() for tensor in of_parameter.values()]


def _difference(got: Tensor, part: slice, want: Tensor, before: Tensor | None, shaken: list[Tensor | None]) -> float:
    """How far `got` is from that `part` of `want`, as a share of the largest change. 0 if rounding explains it."""

    def widened(values: Tensor, cut: slice = slice(None)) -> Tensor:
        values = real(values.reshape(-1)[cut])
        return tame(values.to(want.device, torch.promote_types(values.dtype, torch.float32)))

    if got.numel() != want.reshape(-1)[part].numel():
        return float("inf")
    if not got.numel():
        return 0.0
    start = before if before is not None and before.shape == want.shape else torch.zeros_like(want)
    change, wanted = float((widened(want) - widened(start)).abs().max()), widened(want, part)
    bound = torch.zeros_like(wanted)
    if want.is_floating_point() or want.is_complex():
        precision = torch.finfo(want.dtype)
        bound = 4 * precision.eps * torch.maximum(wanted.abs(), widened(start, part).abs())
        bound += rounding_bound(want.dtype, want.device) * change + precision.tiny
    for other in shaken:
        if other is not None and other.shape == want.shape:
            bound += (widened(other, part) - wanted).abs()
    gaps = (widened(got) - wanted).abs_()
    if (gaps <= bound).all():
        return 0.0
    return float(gaps.max()) / change if change else float("inf")


def _copy_of(optimizer: Optimizer, stand_ins: Mapping[Tensor, Tensor]) -> Optimizer:
    """A copy of `optimizer` that steps `stand_ins` in place of the parameters that they are keyed by.

    `deepcopy` alone would drop all attributes but torch's own three, and copy the whole model.
    """
    memo: dict[int, Any] = {}
    for param in (param for group in all_groups(optimizer) for param in group["params"]):
        memo[id(param)] = stand_ins[param] if param in stand_ins else nn.Parameter(torch.empty(0))
        vars(memo[id(param)]).update(vars(param))  # Marks that the optimizer may look for.
    originals = list(family(optimizer).values())
    memo |= {id(original): object.__new__(type(original)) for original in originals}
    for original in originals:
        state = {key: value for key, value in original.state.items() if key in stand_ins or not isinstance(key, Tensor)}
        memo.setdefault(id(original.state), defaultdict(dict, copy.deepcopy(state, memo)))
        for value in vars(original).values():
            for param in value.parameters() if isinstance(value, nn.Module) else ():
                memo.setdefault(id(param), nn.Parameter(torch.empty(0)))
    for original in originals:
        # A schedule wraps `step` on the instance, and hooks would report the copy's step as a real step.
        kept = {name: value for name, value in vars(original).items() if name != "step"}
        kept |= {name: type(value)() for name, value in kept.items() if name.endswith("_hooks")}
        vars(memo[id(original)]).update(copy.deepcopy(kept, memo))
    return memo[id(optimizer)]
