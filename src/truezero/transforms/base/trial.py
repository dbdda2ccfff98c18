"""The passes of one proof: a plain one, and transformed ones until all that is still on agrees with it."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truezero.core.runtime import runtime
from truezero.errors import TruezeroError
from truezero.transforms.base.dry_run import dry_run, gradients_diverted, set_eval, turn_dropout_off
from truezero.transforms.base.proof_batch import ProofBatch
from truezero.transforms.base.proof_pass import Difference, ProofPass, difference_of, tolerance_for
from truezero.transforms.base.transform import Switch, Transform

# By the block at which each shows, or by the root for all that is outside the blocks.
Differences = dict[nn.Module, Difference]


class Subject(NamedTuple):
    """What a proof runs: the decoder, or the head."""

    root: nn.Module
    forward: Callable[..., Any]
    # Where a pass is cut. A difference is named by its block, and turns the transform off in that block alone.
    blocks: Sequence[nn.Module] = ()
    embedding: nn.Module | None = None


class PlainPassError(Exception):
    """The model cannot be proved on this batch. The message is what it has raised."""


class _TooLargeError(PlainPassError):
    pass


class Trial:
    """Finds the switches that must stay off, and adds them to `refused`.

    The ranks that share the batch must run the same passes, though one may have tiles that another lacks. So whatever
    decides on a further pass is agreed among them.
    """

    def __init__(
        self,
        model: nn.Module,
        subject: Subject,
        transforms: list[Transform],
        frozen: Collection[Tensor],
        refused: set[Switch],
    ) -> None:
        self._model, self._subject, self._transforms = model, subject, transforms
        self._frozen, self._refused = frozen, refused
        self._sites = [*subject.blocks, subject.root]
        self._site_of = {inner: block for block in subject.blocks for inner in block.modules()}
        # Sites with randomness that has no rate to set to 0. They are compared in eval mode.
        self._in_eval: set[nn.Module] = set()
        self.found: dict[Transform, Differences] = {}
        self.segments_compared = 0

    def run(self, batch: ProofBatch) -> None:
        """Compare on `batch`. If its row was cut to make room for the gradients, compare the outputs on more of it."""
        for transform in self._transforms:
            batch = transform.for_proof(batch)
        longer = batch.lengthened() if any(each.depends_on_length for each in self._transforms) else None
        try:
            if torch.is_grad_enabled() or longer is None:
                self._run_on_what_fits(batch)
            if longer is not None:
                with torch.no_grad():
                    self._run_on_what_fits(longer)
        finally:
            self._turn_on(self._transforms)

    def _run_on_what_fits(self, batch: ProofBatch) -> None:
        while True:
            try:
                return self._refuse_what_differs(batch)
            except _TooLargeError:
                if (half := batch.halved()) is None:
                    raise
                batch = half

    def _refuse_what_differs(self, batch: ProofBatch) -> None:
        self._batch = batch
        plain = self._plain_pass()
        while differing := self._compare(plain, self._transforms):
            drawing = {self._site(each.module) for each in plain.segments if each.has_drawn_random_numbers}
            if random := set(self._agreed(drawing)) & set(differing) - self._in_eval:
                self._in_eval |= random
                plain = self._plain_pass()
            elif not self._on_any_rank(self._refuse(self._blame(plain, differing))):
                return  # All is plain, and the model does not repeat its own results.

    def _blame(self, plain: ProofPass, differing: Differences) -> dict[Transform, Differences]:
        """The transforms that differ alone. If none does, it is their combination."""
        shared = [each for each in self._transforms if each.is_shared]
        if not self._on_any_rank(len(self._transforms) > 1):
            return dict.fromkeys(self._transforms, differing)
        alone = {each: self._compare(plain, [each]) for each in shared}
        with contextlib.ExitStack() as by_itself:
            for transform in shared:
                by_itself.enter_context(transform.suspended())
            alone |= {each: self._compare(plain, [each]) for each in self._transforms if each not in shared}
        if self._on_any_rank(any(alone.values())):
            return {transform: sites for transform, sites in alone.items() if sites}
        return dict.fromkeys(self._transforms, differing)

    def _refuse(self, blamed: dict[Transform, Differences]) -> bool:
        """Turn each transform off at its sites. If it is off there already, the cause is elsewhere, so turn it all off.
        False if nothing was left to turn off."""
        count = len(self._refused)
        for transform, sites in blamed.items():
            if left := {module: switch for module, switch in transform.switches.items() if switch not in self._refused}:
                self._refused.update([left[module] for module in left if self._site(module) in sites] or left.values())
                self.found[transform] = self.found.get(transform, {}) | sites
        return len(self._refused) > count

    def _plain_pass(self) -> ProofPass:
        plain = self._pass([], None)
        if self._on_any_rank(plain.error is not None):
            raise PlainPassError(plain.error or "on another rank")
        return plain

    def _compare(self, plain: ProofPass, transforms: list[Transform]) -> Differences:
        """The sites at which a pass with `transforms` differs, in their order. A sequence group gets one answer."""
        transformed, tolerance = self._pass(transforms, plain), tolerance_for(self._subject.root)
        found: Differences = {}
        done = len(transformed.segments)
        if done < len(plain.segments):
            found[self._site(plain.segments[done].module)] = Difference(f"it raises {transformed.error}")
        if not self._agreed(found) and done:
            got, want = self._average(torch.stack([transformed.gradients(), plain.gradients()])).cpu()
            for at, segment in enumerate(transformed.segments):
                if difference := difference_of(segment, got[at], want[at], tolerance):
                    found.setdefault(self._site(segment.module), difference)
            self.segments_compared = done
        return {site: found.get(site, Difference("it differs on another rank")) for site in self._agreed(found)}

    def _pass(self, transforms: list[Transform], plain: ProofPass | None) -> ProofPass:
        root, forward, blocks, embedding = self._subject
        with_gradients, is_too_large = torch.is_grad_enabled(), False
        self._turn_on(transforms)
        with dry_run(self._model), contextlib.ExitStack() as stack:
            recorded = ProofPass(self._batch.mask, with_gradients=with_gradients, plain=plain)
            turn_dropout_off(root)
            set_eval(module for module in root.modules() if self._site(module) in self._in_eval)
            for module in root.modules():
                if vars(module).get("gradient_checkpointing") is True:
                    vars(module)["gradient_checkpointing"] = False
            if runtime.calls.has_outer_hooks():  # A checkpoint around the model would count what this pass saves.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
            stack.enter_context(gradients_diverted(self._model, recorded.record_weight_gradient, self._frozen))
            try:
                cuts = [*blocks, embedding] if embedding else blocks
                recorded.run(root, cuts, lambda: self._batch.given_to(forward, recorded.as_input))
            except TruezeroError:
                raise
            except Exception as error:  # Whatever the model's own code raises.
                recorded.error, is_too_large = repr(error), isinstance(error, torch.OutOfMemoryError)
        if self._on_any_rank(is_too_large):
            raise _TooLargeError(recorded.error or "on another rank")
        return recorded

    def _turn_on(self, transforms: list[Transform]) -> None:
        for transform in self._transforms:
            for switch in transform.switches.values():
                switch.is_on = transform in transforms and switch not in self._refused

    def _site(self, module: nn.Module) -> nn.Module:
        return self._site_of.get(module, self._subject.root)

    def _on_any_rank(self, is_true: bool) -> bool:
        return bool(self._average(torch.tensor([is_true])))

    def _agreed(self, sites: Collection[nn.Module]) -> list[nn.Module]:
        """The sites that any rank of the sequence group has named."""
        votes = self._average(torch.tensor([site in sites for site in self._sites])).tolist()
        return [site for site, vote in zip(self._sites, votes, strict=True) if vote]

    def _average(self, values: Tensor) -> Tensor:
        values = values.to(runtime.world.device, torch.float32)
        for transform in self._transforms:
            values = transform.average(values)
        return values
