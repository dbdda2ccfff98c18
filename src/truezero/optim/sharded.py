"""The optimizer that `initialize` returns: the user's own, stepped on the ranks' shards."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import nn
from torch.optim import Optimizer

from truezero import log, torch_private
from truezero.core.extension import nested
from truezero.core.flat_param import ParamInfo
from truezero.core.grad_collector import UNSCALED_LOSS
from truezero.core.grad_edits import EditSummary
from truezero.core.rewrite import by_flat
from truezero.core.runtime import info_of, runtime
from truezero.cores import usable_cores
from truezero.errors import UsageError
from truezero.optim import checks, clipping
from truezero.optim.choice import Granularity, granularity_of, make_updater, step_methods
from truezero.optim.norm import DeviceScaling, measure_on_device, measure_on_host
from truezero.optim.other_optimizers import ClearedGradients
from truezero.optim.outcomes import StepOutcomes
from truezero.optim.pieces import PieceUpdater
from truezero.optim.scaler import LossScaler
from truezero.optim.state_dict import LOADING, is_share, load_into_tables, load_share, with_all_objects
from truezero.optim.state_proxy import fetched
from truezero.optim.updates import Members, Updater
from truezero.optim.whole import WholeUpdater, trainable
from truezero.optim.wrapped import family
from truezero.semantics.build import check_disk, reserve_disk
from truezero.sharding.model import ShardedModel

__all__ = ["ShardedOptimizer"]


ENGINE_STEP = "running engine.step()"
_ACTIVITY = "taking an optimizer step"
# Methods that move the weights between two states, as schedule-free optimizers have.
_MODES = ("train", "eval")


class _Report(NamedTuple):
    """What a rank tells the others before an update. The first two are digests."""

    members: int
    settings: int
    # Names a tensor that the script has put into the optimizer's state, and that does not fit its parameter.
    misfit: str | None
    state_edits: dict[str, EditSummary]
    grad_edits: dict[str, EditSummary]
    lacks_loss_scale: bool


def _outcome(name: str) -> Any:
    """An attribute that waits for the device, if the host does not know yet how the last step went."""
    return property(
        lambda self: getattr(self._outcomes.read_back(), name),
        lambda self, value: setattr(self._outcomes.read_back(), name, value),
    )


class ShardedOptimizer(Optimizer):
    """Shares its groups, state and defaults with the user's optimizer, which is `optimizer`.

    At stage 3 there is one even without an optimizer, because libraries look for the model through it.
    """

    # All that are alive and have an optimizer of the user's.
    instances: ClassVar[weakref.WeakSet["ShardedOptimizer"]] = weakref.WeakSet()

    def __init__(self, model: ShardedModel, optimizer: Optimizer | None) -> None:
        # Not `super().__init__`: it would make groups and state of our own.
        self.model, self.optimizer = model, optimizer
        self._outcomes = StepOutcomes(LossScaler(model.settings, model.step_state))
        weakref.finalize(self, self._outcomes.read_back, wait=False)  # Tells of a skipped last step.
        self._updater: Updater | None = None
        # Closes the present updater when the model closes.
        self._closing = contextlib.ExitStack()
        # What the optimizer's `step` must see, as the ranks last agreed.
        self._granularity = Granularity.PIECES
        # What this rank's `step` must see, and the `step_methods` that this was worked out for.
        self._own_granularity, self._step_methods = Granularity.PIECES, list[object]()
        self._cleared = ClearedGradients(model.step_state, model.infos.values())
        self._step_guard = _StepGuard()
        self._last_mode: str | None = None
        if optimizer is not None:
            self._adopt(optimizer)

    def _adopt(self, optimizer: Optimizer) -> None:
        model, members, activity = self.model, self.members(), "sharding the optimizer"
        for each in family(optimizer).values():
            torch_private.add_missing_hook_tables(each)
            model.on_close(each.register_state_dict_post_hook(with_all_objects, prepend=True).remove)
        digests, granularities = zip(
            *runtime.all_gather_object(activity, (checks.digest(members), granularity_of(optimizer))), strict=True
        )
        checks.same_members(members, digests)
        self._updater = make_updater(optimizer, model, members, max(granularities))
        modes = [name for name in _MODES if callable(getattr(type(optimizer), name, None))]
        for name in modes if self._updater.whole_tensors else ():
            setattr(optimizer, name, functools.partial(_switch_mode, weakref.ref(self), name))
            model.on_close(functools.partial(delattr, optimizer, name))
        vars(optimizer)["load_state_dict"] = functools.partial(_load_state_dict, weakref.ref(self))
        model.on_close(functools.partial(vars(optimizer).pop, "load_state_dict", None))
        self._updater.adopt_state(members)
        self._closing.callback(self._updater.close)
        model.on_close(self._closing.close)
        model.on_close(self._cleared.close)
        self._cleared.watch(members)
        self.synchronize(activity)
        reserve_disk(model.storage, self._updater.room_for_state(members))
        model.on_close(optimizer.register_step_pre_hook(self._step_guard).remove)
        model.on_close(optimizer.register_load_state_dict_pre_hook(self._step_guard.refuse_load).remove)
        ShardedOptimizer.instances.add(self)
        if any(flat.grad.tier.device != flat.device for flat in model.grads.flats):
            _use_host_cores(model.world.node_size)

    def __getattr__(self, name: str) -> Any:
        """The user's optimizer may have further methods and attributes."""
        if name.startswith("_") or name == "optimizer" or self.optimizer is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.optimizer, name)

    @property
    def updater(self) -> Updater:
        if self._updater is None:
            raise UsageError("This engine has no optimizer. Pass one to initialize(), or name one in the config.")
        return self._updater

    @property
    def module(self) -> nn.Module:
        return self.model.module

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups if self.optimizer is not None else []

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.updater.optimizer.param_groups = groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.optimizer.state if self.optimizer is not None else {}

    @state.setter
    def state(self, state: Any) -> None:
        self.updater.optimizer.state = state

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self.optimizer.defaults if self.optimizer is not None else {}

    overflow = _outcome("overflow")
    skipped_steps = _outcome("skipped_steps")
    grad_norm = _outcome("grad_norm")
    loss_scaler = _outcome("scaler")

    @property
    def loss_scale(self) -> float:
        return self.model.step_state.loss_scale

    cur_scale = loss_scale

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.updater.optimizer.add_param_group(param_group)

    def register_step_pre_hook(self, hook: Any) -> Any:
        return self.updater.optimizer.register_step_pre_hook(hook)

    def register_step_post_hook(self, hook: Any) -> Any:
        return self.updater.optimizer.register_step_post_hook(hook)

    def members(self) -> dict[ParamInfo, int]:
        """The optimizer's parameters, each with the index of its group. Groups may change at any time.

        They come in the model's order, since collectives follow it and ranks may list their parameters differently.
        """
        members = {}
        for position, group in enumerate(self.param_groups):
            for param in group["params"]:
                info = info_of(param)
                if info is not None and self.model.infos.get(info.name) is info:
                    if info.flat.takes_grads:
                        members[info] = position
                elif param.requires_grad:
                    raise UsageError(
                        f"The optimizer has a parameter of shape {list(param.shape)} that is not in the model, so it "
                        "would drift apart between ranks. Make it an attribute of the model before initialize()."
                    )
        return {info: members[info] for info in sorted(members, key=lambda info: info.order)}

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.model.grads.zero_grad(set_to_none=set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Clip, update and clear the gradients. All ranks call this."""
        with torch.enable_grad():
            loss, optimizer = closure() if closure else None, self.updater.optimizer
        self._cleared.leave_out(self.members)
        with (
            runtime.transaction(_ACTIVITY, within=ENGINE_STEP, is_step=True),
            self.unguarded(),
            torch_private.step_hooks_run_once(optimizer),
        ):
            self.model.step_state.apply_postponed_clears()
            members = self.synchronize(_ACTIVITY, for_step=True)
            if self._granularity is Granularity.ALL_PARAMETERS and not self.updater.replicated:
                self._replicate(members)
            check_disk(self.model.storage)
            if self.model.script_rescales_gradients:
                clipping.drop_default(self.model)
            others = [info for info in self.model.grads.present() if info not in members]
            with nested(extension.around_update() for extension in self.model.extensions):
                self._update(members)
            runtime.world.coordinator.forecast.end_step()
            for extension in self.model.extensions:
                extension.after_update()
        self._cleared.watch(members, others)
        return loss

    def _replicate(self, members: Members) -> None:
        """A `step` that any rank has wrapped since `initialize` may look at all parameters, so it gets them all."""
        earlier = self.updater
        earlier.state.unshard()
        self._updater = make_updater(earlier.optimizer, self.model, members, self._granularity, earlier)
        self._closing.pop_all()
        self._closing.callback(self._updater.close)
        self.synchronize(_ACTIVITY)

    @contextlib.contextmanager
    def unguarded(self) -> Iterator[None]:
        """Inside, the user's optimizer accepts a step and a load."""
        self._step_guard.is_open = True
        try:
            yield
        finally:
            self._step_guard.is_open = False

    def synchronize(self, activity: str, *, for_step: bool = False) -> Members:
        """Take in the script's changes to weights and state, and check that all ranks have made the same."""
        self.model.check_open()
        model, members, state, optimizer = self.model, self.members(), self.updater.state, self.updater.optimizer
        misfit, settings = state.absorb(members), checks.settings_of(optimizer) if for_step else []
        self.updater.note_members(members)
        if (methods := step_methods(optimizer)) != self._step_methods:
            self._own_granularity, self._step_methods = granularity_of(optimizer), methods
        grads = (model.grads.edit_summaries(), model.grads.awaits_scaled_pass) if for_step else ({}, False)
        mine = _Report(checks.digest(members), checks.settings_digest(settings), misfit, state.edit_summaries(), *grads)
        granularities, reports = zip(
            *model.synchronize(activity, (self._own_granularity, mine), gradients=for_step), strict=True
        )
        self._granularity = max(granularities)
        if mine.misfit or mine.lacks_loss_scale or any(report != mine for report in reports):
            self._compare(reports, members, settings)
        state.clear_edits()
        return members

    def _compare(self, reports: Sequence[_Report], members: Members, settings: list[dict[str, str]]) -> None:
        """Raise on all ranks, unless their reports differ only by rounding."""
        checks.same_members(members, [report.members for report in reports])
        try:
            checks.same_edits([report.grad_edits for report in reports])
        except UsageError:
            self.model.grads.clear()  # No later edit could make them agree again.
            raise
        checks.no_misfit([report.misfit for report in reports])
        checks.same_state_edits([report.state_edits for report in reports])
        checks.same_settings(settings, [report.settings for report in reports])
        if any(report.lacks_loss_scale for report in reports):
            raise UsageError(UNSCALED_LOSS)

    def _update(self, members: Members) -> None:
        model, culprit = self.model, None
        with model.step_state.update(), torch_private.unobserved():
            used = model.grads.keep_only(members)
            with_grads = {info: group for info, group in members.items() if info in used}
            divisor = model.mesh.gradient_divisor(model.step_state.loss_scale)
            if self._can_decide_on_device(with_grads):
                self._update_unless_skipped(members, with_grads, divisor)
            else:
                culprit = self._measure_and_update(members, with_grads, divisor)
        model.buffer_backup.after_step()
        model.grads.clear()
        if culprit is not None:
            self._outcomes.conclude(model.step_state.steps, culprit)

    def _measure_and_update(self, members: Members, with_grads: Members, divisor: float) -> str:
        """The host waits for the norm. Returns the name of a gradient that is not finite, if there is one."""
        squares, culprit = measure_on_host(self.model, with_grads, _ACTIVITY)
        self._outcomes.read_back().note_norm(squares, divisor)
        if self.overflow:
            self.model.buffer_backup.restore()
        else:
            limit = self.model.settings.gradient_clipping
            shrunk_by = max(1.0, (self.grad_norm + 1e-6) / limit) if limit else 1.0
            divisor *= shrunk_by
            with (
                self.model.step_state.changing_masters(),
                clipping.yielding_to_step(self.model, shrunk_by)
                if self.updater.replicated
                else contextlib.nullcontext(),
            ):
                for info in with_grads:
                    info.flat.widen_master()
                    info.was_trained = True
                self._publish_or_raise(members, self.updater.update(members, with_grads, divisor))
        return culprit

    def _can_decide_on_device(self, with_grads: Members) -> bool:
        """All ranks call this. True only if each of them can clip and skip inside a fused Adam."""
        if self.model.world.device.type == "cpu" or not isinstance(self.updater, PieceUpdater):
            return False
        mine = self.updater.can_skip_on_device(with_grads) and self._outcomes.may_conclude_later
        return all(runtime.all_gather_object(_ACTIVITY, mine))

    def _update_unless_skipped(self, members: Members, with_grads: Members, divisor: float) -> None:
        """The device clips and skips by itself, so the host does not wait."""
        flats = list(by_flat(with_grads))
        squares = measure_on_device(self.model, flats)
        self._outcomes.conclude_later(self.model.step_state.steps + 1, [f.name for f in flats], squares, divisor)
        scaling = DeviceScaling.of(squares.sum(), divisor, self.model.settings.gradient_clipping)
        self.model.buffer_backup.restore(scaling.found_inf)
        with self.model.step_state.changing_masters():
            self._publish_or_raise(members, cast(PieceUpdater, self.updater).update(members, with_grads, scaling))

    def _publish_or_raise(self, members: Members, failure: BaseException | None) -> None:
        state, problem = self.updater.state, failure and f"{type(failure).__name__}: {failure}".rstrip(".")
        reports = runtime.world.coordinator.all_gather_in_step((problem, state.changes(members)))
        state.publish(members, [changes for _, changes in reports])
        for rank, (problem, _) in enumerate(reports):
            if problem:
                self.model.step_state.fail(f"rank {rank} raised {problem}")
                if failure:
                    raise failure
                self.model.step_state.check_intact()

    def _switch_mode(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Run `train` or `eval` on the fp32 masters. A repeat, as Trainer makes many, skips the collectives."""
        optimizer, updater, mode = self.updater.optimizer, self.updater, repr((name, args, kwargs))
        own = getattr(type(optimizer), name)
        method = functools.update_wrapper(functools.partial(own, optimizer, *args, **kwargs), own)
        if mode == self._last_mode or self._step_guard.is_open or not isinstance(updater, WholeUpdater):
            return method()
        with runtime.transaction(activity := f"calling the optimizer's {name}()"), self.unguarded():
            members = self.synchronize(activity)
            with torch_private.unobserved(), self.model.step_state.changing_masters():
                result = updater.run(method, trainable(members))
                self._publish_or_raise(members, None)
        self._last_mode = mode
        return result

    def after_load(self) -> None:
        """Show the script the state that has replaced the shares. All ranks call this."""
        self._last_mode = None
        self.model.buffer_backup.take()
        self.updater.publish(self.members(), LOADING)

    def state_dict(self) -> dict[str, Any]:
        """The whole state, as in one process. Its tensors are fetched as they are used or saved, by any one rank."""
        packed = self.optimizer.state_dict() if self.optimizer is not None else {"state": {}, "param_groups": []}
        return {**packed, "loss_scaler": self.loss_scaler.state_dict()} if self.model.settings.scales_loss else packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """All ranks call this with the same whole state, of this run or of any other."""
        packed = fetched({key: value for key, value in state_dict.items() if key != "loss_scaler"})
        with runtime.transaction(LOADING):
            if self._updater:
                self.model.synchronize(LOADING)
                with self.unguarded():
                    (load_share if is_share(packed) else load_into_tables)(self.updater, self.members(), packed)
                self.updater.state.clear_edits()
                self.synchronize(LOADING)
                self.after_load()
            if "loss_scaler" in state_dict:
                self.loss_scaler.load_state_dict(state_dict["loss_scaler"])

    def __repr__(self) -> str:
        return f"ShardedOptimizer({self.optimizer!r})"


def optimizer_of(info: ParamInfo) -> ShardedOptimizer | None:
    """The one that keeps the state of a parameter."""
    return next((each for each in ShardedOptimizer.instances if each.model.infos.get(info.name) is info), None)


def _switch_mode(sharded: "weakref.ref[ShardedOptimizer]", name: str, *args: Any, **kwargs: Any) -> Any:
    """Set on the user's optimizer, which must not keep the engine alive."""
    return cast(ShardedOptimizer, sharded())._switch_mode(name, *args, **kwargs)


def _load_state_dict(reference: "weakref.ref[ShardedOptimizer]", state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """Replaces `load_state_dict` on the user's optimizer. Inside a load of ours, it calls the class's own."""
    sharded = cast(ShardedOptimizer, reference())
    if not sharded._step_guard.is_open:
        return sharded.load_state_dict(state_dict)
    optimizer = sharded.updater.optimizer
    return type(optimizer).load_state_dict(optimizer, state_dict, *args, **kwargs)


class _StepGuard:
    """A step hook on the user's optimizer, which refuses every step but ours. It must not keep the engine alive."""

    is_open = False

    def __call__(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self.is_open:
            raise UsageError(
                "This optimizer now works on shards. Call engine.step(), or step the optimizer that initialize() "
                "returned."
            )

    def refuse_load(self, optimizer: Optimizer, state: Any) -> None:
        if not self.is_open:
            raise UsageError(
                "This optimizer now works on shards. Call load_state_dict() of the optimizer that initialize() "
                "returned, on all ranks."
            )


def _use_host_cores(ranks_on_node: int) -> None:
    """Launchers leave each rank one thread, on which the offloaded update of a large model takes many seconds."""
    if torch.get_num_threads() == 1 and (threads := usable_cores() // ranks_on_node) > 1:
        torch.set_num_threads(threads)
        log.inform(f"The offloaded update runs on {threads} threads in each rank. To choose, set OMP_NUM_THREADS > 1.")
