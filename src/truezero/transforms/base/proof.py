"""Proves the transforms on the real model: a transformed pass over a real batch must equal the plain one."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from truezero import log, torch_private
from truezero.core.extension import Extension
from truezero.core.runtime import runtime
from truezero.sharding.chain import Link, Order, own_method
from truezero.sharding.model import ShardedModel
from truezero.transforms.base.forward_call import tokens_of
from truezero.transforms.base.model_parts import argument_names, by_name, find_parts
from truezero.transforms.base.proof_batch import LONGER, ProofBatch, most_tokens, part_of_batch
from truezero.transforms.base.proof_pass import Difference
from truezero.transforms.base.transform import Switch, Transform, is_proving
from truezero.transforms.base.trial import Differences, PlainPassError, Subject, Trial

# A model that fails this often in the plain pass stays plain. Once may be a bad batch, which the script skips.
_MOST_FAILURES = 3


class Refusal(NamedTuple):
    """A transform that has been turned off somewhere."""

    setting: str
    module: str
    difference: Difference
    # Whether only `repeat` has found it, so that earlier steps may have been wrong.
    was_in_use: bool


class _Proved(NamedTuple):
    is_training: bool
    has_gradients: bool
    length: int

    def covers(self, other: "_Proved", transform: Transform) -> bool:
        is_long_enough = other.length < transform.growth * self.length or not transform.depends_on_length
        return self.is_training >= other.is_training and self.has_gradients >= other.has_gradients and is_long_enough


class Proof(Extension):
    """Checks one engine's transforms before the decoder's call that first uses them, and turns off what differs.

    It checks again when the model first trains, when a batch is `Transform.growth` times as long, when a module or a
    `forward` has been replaced, and in each audited step. A rank may do so alone, but slices need its sequence group.
    After each update the ranks take on each other's refusals, since one's batch may show what another's does not.
    """

    def __init__(self, model: ShardedModel) -> None:
        self._model, self._settings, self._group_size = model.module, model.settings, model.mesh.sequence.size
        self._sharded = weakref.proxy(model)
        self._transforms: list[Transform] = []
        # By transform and by the code of the modules that ran.
        self._proved: dict[tuple[Transform, int], list[_Proved]] = {}
        self._proved_before_repeat: dict[tuple[Transform, int], list[_Proved]] = {}
        self._refused: set[Switch] = set()
        self._failures = 0
        # The message for each switch that this rank has turned off since the last update, by setting and module name.
        self._news: dict[tuple[str, str], str] = {}
        self._refused_by_others: dict[tuple[str, str], str] = {}
        self._checked: dict[Transform, None] = {}
        # For the audit, since `repeat`.
        self.refusals: list[Refusal] = []
        self.segments_compared = 0
        self._parts = parts = find_parts(model.module)
        # Experts can be spread in any model. It is then proved whole, and cut at its units.
        leaves = [each for each, unit in model.units.items() if not unit.has_children and each is not model.module]
        self._blocks = parts.blocks if parts else leaves
        self._cleanup = contextlib.ExitStack()

    def close(self) -> None:
        self._cleanup.close()

    def add(self, transform: Transform) -> None:
        """Prove a transform of the decoder's modules from now on."""
        if not self._transforms:
            _BeforeDecoder(self).install(self._cleanup, self._parts.decoder if self._parts else self._model)
        self._transforms.append(transform)

    def has_news(self) -> bool:
        return bool(self._news)

    def after_update(self) -> None:
        """Turn off what other ranks have. Here all ranks of a sequence group do so at the same point."""
        if self._sharded.has_news:
            for news in runtime.all_gather_object("sharing the proof's results", self._news):
                self._refused_by_others |= news
            self._news = {}
        names = self._names() if self._refused_by_others else {}
        for transform in dict.fromkeys((*self._transforms, *self._checked)) if names else ():
            with transform.switching():
                for module, switch in transform.switches.items():
                    message = self._refused_by_others.pop((transform.setting, names.get(module, "")), None)
                    if message and switch not in self._refused:
                        switch.is_on = False
                        self._refused.add(switch)
                        log.warn_once(message)

    @property
    def has_run(self) -> bool:
        """Whether a transform that is still on has ever needed a proof."""
        return any(not self._refused.issuperset(each.switches.values()) for each in self._checked)

    def repeat(self) -> None:
        """Prove everything again, on the next batch."""
        self._proved_before_repeat, self._proved = self._proved_before_repeat | self._proved, {}
        self.refusals, self.segments_compared = [], 0

    @torch_private.never_compiled
    def before_decoder(self, link: Link, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (parts := self._parts) is None:
            if torch.is_grad_enabled():  # Generation passes caches, which a further call would fill.
                subject = Subject(link.module, link.inner, self._blocks)
                self.check(subject, self._transforms, 1, lambda: ProofBatch(args, kwargs))
            return
        arguments = by_name(argument_names(type(parts.decoder).forward), args, kwargs)
        if (tokens := tokens_of(arguments)) is None or tokens.ndim < 2 or tokens.shape[1] < 2:
            return
        rows, length = tokens.shape[:2]
        most = most_tokens(parts.config.hidden_size, rows * length // self._group_size, self._settings)
        self.check(
            Subject(parts.decoder, link.inner, self._blocks, parts.decoder.get_input_embeddings()),
            [transform for transform in self._transforms if transform.applies(rows, length)],
            min(length, LONGER * most),
            lambda: part_of_batch(arguments, tokens, most, parts.config),
        )

    def check(
        self, subject: Subject, transforms: list[Transform], length: int, batch: Callable[[], ProofBatch]
    ) -> None:
        """Prove those of `transforms` that need it. `batch` gives real inputs of `length` tokens."""
        if not transforms or is_proving() or torch_private.in_backward() or not torch_private.saved_hooks_allowed():
            return
        now, code = _Proved(subject.root.training, torch.is_grad_enabled(), length), _code_of(subject.root)
        open_ = [each for each in transforms if not self._refused.issuperset(each.switches.values())]
        due = [each for each in open_ if not any(was.covers(now, each) for was in self._proved.get((each, code), ()))]
        if not due:
            return
        due = [each for each in open_ if each in due or (each.depends_on_length and not each.is_shared)]
        self._checked |= dict.fromkeys(due)
        frozen = [param for each in self._transforms for param in each.frozen]
        runtime.may_need_memory("proving transforms")
        trial = Trial(self._model, subject, due, frozen, self._refused)
        with contextlib.ExitStack() as stack:
            for transform in transforms:
                # Tiles may be due on one rank of a group alone, because of its budget or of what it has generated.
                stack.enter_context(transform.switching() if transform in due else transform.suspended())
            try:
                trial.run(batch())
            except PlainPassError as error:
                self._give_up(subject, due, error)
                due = []
        self.segments_compared += trial.segments_compared
        for transform, differences in trial.found.items():
            earlier = self._proved_before_repeat.get((transform, code), ())
            self._report(transform, differences, any(was.covers(now, transform) for was in earlier))
        for transform in due:
            self._proved.setdefault((transform, code), []).append(now)

    def _give_up(self, subject: Subject, transforms: list[Transform], error: Exception) -> None:
        self._failures += 1
        # Only a proof turns the switches on again, so the next batch must get one.
        self._proved = {key: proved for key, proved in self._proved.items() if key[0] not in transforms}
        for transform in transforms:
            for switch in transform.switches.values():
                switch.is_on = False
            if self._failures >= _MOST_FAILURES:
                self._refused.update(transform.switches.values())
            log.warn_once(
                f"{transform.setting} cannot be checked, since {type(subject.root).__name__} fails on a part of the "
                f"batch without the script's hooks ({error}). So it runs the plain way, which {transform.cost}.",
                any_rank=True,
            )

    def _report(self, transform: Transform, found: Differences, was_in_use: bool) -> None:
        names, (first, difference) = self._names(), next(iter(found.items()))
        self.refusals += [Refusal(transform.setting, names[at], by, was_in_use) for at, by in found.items()]
        off = [module for module, switch in transform.switches.items() if switch in self._refused]
        where = "that module" if len(found) == 1 else f"that module and {len(found) - 1} more"
        message = (
            f"{transform.setting} would change the numbers of {names[first]}: {difference}. So "
            f"{'all that it applies to' if len(off) == len(transform.switches) else where} will run the plain way, "
            f"which {transform.cost}."
        )
        log.warn_once(message)
        self._news |= {(transform.setting, names[module]): message for module in off if module in names}

    def _names(self) -> dict[nn.Module, str]:
        return {module: name or "the model" for name, module in self._model.named_modules()}


class _BeforeDecoder(Link):
    order = Order.PROOF

    def __init__(self, proof: Proof) -> None:
        self._proof = proof

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        self._proof.before_decoder(self, args, kwargs)
        return self.inner(*args, **kwargs)


def _code_of(root: nn.Module) -> int:
    """A number that changes when the script replaces a module or a `forward`."""
    methods = map(own_method, root.modules())
    return hash(tuple(id(getattr(method, "__code__", type(method))) for method in methods))


def proof_of(model: ShardedModel) -> Proof:
    """The engine's one `Proof`, which the first caller adds."""
    if not (found := [extension for extension in model.extensions if isinstance(extension, Proof)]):
        model.extend(proof := Proof(model))
        return proof
    return found[0]
