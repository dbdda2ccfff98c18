"""Decides which steps are audited, and brings the ranks to one verdict on each."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from truezero import launcher_protocol, log, torch_private
from truezero.core.extension import Extension
from truezero.core.flat_param import ParamInfo
from truezero.core.runtime import runtime
from truezero.errors import AuditError
from truezero.features.audit import findings
from truezero.features.audit.compilation import CompilationHistory
from truezero.features.audit.findings import Tally
from truezero.features.audit.splitting import report_proof
from truezero.features.audit.step import AuditedStep
from truezero.features.audit.update import UpdateCheck
from truezero.optim.sharded import ShardedOptimizer
from truezero.transforms.base.proof import Proof


class Auditor(Extension):
    """Audits one engine's steps. It passes the engine's hooks on to the `AuditedStep`, while there is one."""

    observes_parameters = True

    def __init__(self, optimizer: ShardedOptimizer, *, scheduled: bool) -> None:
        """`scheduled` says that the engine has a learning-rate schedule."""
        model, self._optimizer = optimizer.model, weakref.proxy(optimizer)
        self._settings, self._world, self._step_state = model.settings, model.world, model.step_state
        self._mesh = model.mesh
        self._proof = next((each for each in model.extensions if isinstance(each, Proof)), None)
        self._units, self._flats, self._gradients = model.units, model.flats, model.grads
        self._infos, self._scheduled = list(model.infos.values()), scheduled
        self._output = Path(model.settings.audit.output or findings.DEFAULT_OUTPUT).expanduser().absolute()
        self._history = CompilationHistory()
        self._warned: set[tuple[object, ...]] = set()
        self._step: AuditedStep | None = None
        # How many of the next steps are to be audited.
        self._owed = model.settings.audit.first_steps
        self._updating = self._edited_meanwhile = False
        self._begin_if_due()

    # Which steps.

    @torch_private.never_compiled
    def before_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._step:
            self._step.refresh()
        elif self._is_between_steps():
            # Below stage 3 an edit reaches the masters only with the next update.
            self._begin_if_due(edited=any(flat.writes.find() for flat in self._flats))

    def _is_between_steps(self) -> bool:
        return not self._gradients.has_grads and not runtime.calls.in_pass()

    def _is_periodic(self) -> bool:
        every = self._settings.audit.every
        return bool(every and (self._step_state.steps + 1) % every == 0)

    def _begin_if_due(self, *, edited: bool = False) -> None:
        if self._step is None and (edited or self._owed or self._is_periodic()):
            runtime.may_need_memory("auditing a step")
            self._step = AuditedStep(
                self._units, self._infos, self._settings, self._mesh, self._step_state, self._history
            )

    def close(self) -> None:
        if self._step:
            self._step.close()
        self._step = None

    # The update.

    @contextlib.contextmanager
    def around_update(self) -> Iterator[None]:
        """Wraps the optimizer update, after writes and gradients are in. A failure found before it prevents it."""
        optimizer = self._optimizer
        stands = runtime.all_gather_object("auditing a step", (self._step is not None, self._owed))
        step = self._step if all(begun for begun, _ in stands) else None
        number, self._owed = self._step_state.steps + 1, max(max(owed, begun and not step) for begun, owed in stands)
        owed_later, self._edited_meanwhile = self._edited_meanwhile, False
        self._updating = True
        try:
            if step is None:
                self.close()
                yield
            else:
                if self._proof:
                    report_proof(self._proof, step.tally)
                with torch_private.unobserved():
                    self._before_update(step, optimizer, number)
                    update = UpdateCheck(optimizer, number, step.tally)
                yield
                with torch_private.unobserved():
                    self._after_update(step, update, optimizer, number)
                # A step that overflowed has shown nothing of the gradients.
                self._owed = max(self._owed - 1, 0) + int(optimizer.overflow)
        finally:
            # A sequence group must repeat the proof together, so that follows only from what all ranks know.
            if self._proof and (self._owed or self._is_periodic()):
                self._proof.repeat()
            self._updating, self._owed = False, max(self._owed, owed_later)
            self.close()
            self._begin_if_due()

    def _before_update(self, step: AuditedStep, optimizer: ShardedOptimizer, number: int) -> None:
        step.weights.conclude()
        step.conclude_passes()
        step.learning.before_update(step.weights, step.gradients)
        step.gradients.conclude()
        step.gradients.expect_update(optimizer.members())
        if any(runtime.all_gather_object("auditing a step", bool(step.tally.of("failure")))):
            self._gradients.clear()  # A script that catches the error must not apply them.
            self._report(step, number)

    def _after_update(self, step: AuditedStep, update: UpdateCheck, optimizer: ShardedOptimizer, number: int) -> None:
        if optimizer.overflow:
            update.conclude(None)
            step.tally.skip("learning", "the gradients have overflowed", ["model"])
        else:
            step.gradients.conclude_update()
            members, groups = optimizer.members(), optimizer.param_groups
            step.weights.conclude(members)
            update.conclude(step.gradients.divisor(optimizer.grad_norm))
            rates = [float(group["lr"]) if group.get("lr") is not None else None for group in groups]
            warming_up = number == 1 or self._scheduled or any("initial_lr" in group for group in groups)
            if warming_up and not any(rates):
                rates = [None] * len(rates)
            step.learning.after_update(step.weights, step.gradients, {info: rates[at] for info, at in members.items()})
        self._report(step, number)

    def _report(self, step: AuditedStep, number: int) -> None:
        tally = Tally()
        for of_rank in runtime.all_gather_object("auditing a step", step.tally):
            tally.add(of_rank)
        if self._world.rank == 0:
            findings.write(self._output, number, tally)
        log.inform(findings.table(number, tally))
        launcher_protocol.confirm("audit")
        keyed = {(each.cause, each.parameter, each.rank): each for each in tally.of("warning")}
        if new := [each for key, each in keyed.items() if key not in self._warned]:
            log.warn(findings.summarize(number, new))
        self._warned.update(keyed)
        if failures := tally.of("failure"):
            runtime.all_gather_object("auditing a step")  # A launcher ends all ranks as soon as one has stopped.
            raise AuditError(
                f"The audit of step {number} failed.\n{findings.summarize(number, failures)}\n"
                f"The whole report is in {self._output}."
            )

    # What happens in the passes.

    def wrap_compiled(self, module: nn.Module, method: str, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        return self._step.wrap_compiled(module, method, name, call) if self._step else call

    def backward_ending(self) -> None:
        if self._step:
            self._step.gradients.backward_ending()

    def weights_in_use(self, infos: Iterable[ParamInfo]) -> None:
        for info in infos if self._step else ():
            self._step.weights.in_use(info)  # type: ignore[union-attr]

    def weights_rewritten(self, infos: Sequence[ParamInfo], *, from_buffer: bool) -> None:
        for info in infos if self._step else ():
            self._step.weights.rewritten(info, from_buffer=from_buffer)  # type: ignore[union-attr]
        if not self._updating:
            if self._is_between_steps():
                self._begin_if_due(edited=True)
            else:
                self._edited_meanwhile = True

    def gradient_arrived(self, info: ParamInfo, values: Tensor | None) -> None:
        if self._step:
            self._step.gradients.arrived(info, values)

    def expert_shard_in_use(self, info: ParamInfo, values: Tensor) -> None:
        if self._step:
            self._step.weights.expert_shard_in_use(info, values)

    def expert_shard_gradient_produced(self, info: ParamInfo, values: Tensor) -> None:
        if self._step:
            self._step.gradients.expert_shard_produced(info, values)

    def gradients_dropped(self, infos: Iterable[ParamInfo]) -> None:
        if self._step and not self._updating:
            self._step.gradients.dropped(infos)
        elif self._edited_meanwhile and not self._updating and self._is_between_steps():  # As after a load.
            self._edited_meanwhile = False
            self._begin_if_due(edited=True)

    def gradient_assigned(self, info: ParamInfo, values: Tensor | None) -> None:
        if self._step:
            self._step.gradients.assigned(info, values)

    def gradient_piece_set(self, info: ParamInfo, piece: Tensor) -> None:
        if self._step:
            self._step.gradients.piece_set(info, piece)

    def gradient_handed_over(self, info: ParamInfo, values: Tensor, divisor: Tensor | None) -> None:
        if self._step:
            self._step.gradients.handed_over(info, values, divisor)
