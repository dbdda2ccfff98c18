"""All of truezero's process-wide state, in one object."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from truezero.config.blocks import DEFAULT_TIMEOUT_SECONDS
from truezero.core.backward import BackwardTracker
from truezero.core.executor import Executor
from truezero.core.extension import Extension
from truezero.core.flat_param import FlatParam
from truezero.core.gather_scheduler import GatherScheduler
from truezero.core.grad_edits import GradEdits
from truezero.core.registry import Registry
from truezero.core.script_waits import ScriptWaits
from truezero.core.thread_guard import ALL_SIGNALS, current_thread, deferring_signals
from truezero.core.unit_calls import Unit, UnitCalls
from truezero.distributed.mesh import WHOLE_SEQUENCES, Mesh, MeshShape, SequenceRanks
from truezero.distributed.startup import start_default_group
from truezero.distributed.world import World
from truezero.errors import TruezeroError, UsageError


class Runtime:
    """What engines share, because they share the ranks, autograd and `nn.Parameter`. There is one instance: `runtime`.

    Hooks and patches have no engine at hand, and reach everything through it. The layers below get what they need as
    arguments.
    """

    # Set by `connect`.
    world: World
    executor: Executor
    backward: BackwardTracker
    calls: UnitCalls
    script_waits: ScriptWaits

    def __init__(self) -> None:
        self.registry = Registry(on_freed=self._forget)
        # For each flat that is not persistent.
        self.schedulers: dict[FlatParam, GatherScheduler] = {}
        # For each flat that an engine collects gradients for.
        self.grad_edits: dict[FlatParam, GradEdits] = {}
        # Each hooked module's unit, with the handles of its hooks.
        self.units: weakref.WeakKeyDictionary[nn.Module, tuple[Unit, list[Any]]] = weakref.WeakKeyDictionary()
        # The extensions of all open engines, each with the model that keeps it.
        self.extensions: dict[Extension, weakref.ref[object]] = {}
        # For `sharding.hooks.follow`: who follows each module's calls, and whether its computation too; and the hooks.
        self.followers: weakref.WeakKeyDictionary[nn.Module, tuple[dict[Extension, bool], list[RemovableHandle]]]
        self.followers = weakref.WeakKeyDictionary()
        # For `sharding.hooks.outlive`: what keeps each sharded model's parameters, and all such objects still alive.
        self.outliving: weakref.WeakKeyDictionary[nn.Module, object] = weakref.WeakKeyDictionary()
        self.shard_keepers: weakref.WeakSet[object] = weakref.WeakSet()
        # Marked by `set_z3_leaf_modules`.
        self.leaf_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        # The patches of torch that are in place while any parameter is managed, and while any is gathered on use.
        self.managed_patches: contextlib.ExitStack | None = None
        self.sharded_patches: contextlib.ExitStack | None = None
        # DeepSpeed's `ds_*` attributes, once a script has asked for them. They join the managed patches.
        self.extra_patches: dict[tuple[Any, str], Any] = {}
        # What the script gave to `init_distributed`.
        self.requested_timeout: timedelta | None = None
        # For `semantics.collectives`: its kernels in torch's dispatcher, and whether `sys.exit` was given an error.
        self.collective_kernels: object = None
        self.exits_with_failure = False
        # How many collectives the script or its model has called on this rank.
        self.script_collectives = 0
        # What the running step, save or load calls itself.
        self._transaction: str | None = None

    def connect(self) -> World:
        """The first call starts the process groups, so all ranks make it."""
        if not hasattr(self, "world") or self.world.default_group is not dist.group.WORLD:
            if hasattr(self, "script_waits"):
                self.script_waits.deactivate()
            if not dist.is_initialized():
                start_default_group()
            self.world = World(self._timeout(DEFAULT_TIMEOUT_SECONDS))
            self.executor = Executor(self.world)
            self.backward = BackwardTracker(self.executor)
            self.calls = UnitCalls(self.executor, self.backward, self.registry, self.schedulers)
            self.script_waits = ScriptWaits(self.world, self.executor, self.registry)
        return self.world

    def set_timeout(self, seconds: float) -> None:
        self.connect().set_timeout(self._timeout(seconds))

    def _timeout(self, seconds: float) -> timedelta:
        """A config that leaves the timeout at its default yields to `init_distributed`."""
        return (seconds == DEFAULT_TIMEOUT_SECONDS and self.requested_timeout) or timedelta(seconds=seconds)

    def new_mesh(self, shape: MeshShape, sequence: SequenceRanks = WHOLE_SEQUENCES) -> Mesh:
        """All ranks call this."""
        world = self.connect()
        self.all_gather_object("setting up the process groups")
        return Mesh(world, shape, sequence)

    def all_gather_object(self, activity: str, value: Any = None) -> list[Any]:
        """See `Executor.all_gather_object`."""
        self.connect()
        return self.executor.all_gather_object(activity, value)

    def each_extension(self, among: Iterable[Extension] | None = None) -> Iterator[Extension]:
        """The open extensions, for a hook that their engine does not call itself."""
        for extension in tuple(self.extensions if among is None else among):
            # `owner` keeps the garbage collector from closing a deleted engine in the middle of the hook.
            if (reference := self.extensions.get(extension)) and (owner := reference()):
                yield extension
                del owner

    def may_need_memory(self, activity: str, elements: int = 1) -> None:
        """Call this before work other than a training step, so that extensions can first give memory back."""
        for extension in self.each_extension():
            extension.before_other_work(activity, elements)

    @contextlib.contextmanager
    def transaction(self, activity: str, *, within: str | None = None, is_step: bool = False) -> Iterator[None]:
        """For a step, save or load. No signal handler and no other thread gets to see it half done.

        Transactions do not nest, except inside the one that `within` names.
        """
        guard = self.executor.guard
        with guard.held(activity), deferring_signals(ALL_SIGNALS):
            outer = self._transaction
            if outer not in (None, within) or self.backward.is_open:
                raise UsageError(
                    f"This rank began {activity} while it was {outer or 'running a backward pass'}, when the engine's "
                    "state is half changed. In a hook, set a flag, and act on it after engine.step() has returned."
                )
            self._transaction, guard.training_thread = activity, current_thread()
            self.exits_with_failure = False  # The script has caught that exit.
            try:
                if not is_step:
                    self.may_need_memory(activity)
                yield
            finally:
                self._transaction = outer

    @contextlib.contextmanager
    def failing_together(self, activity: str) -> Iterator[None]:
        """A truezero error that the block raises on any rank is raised on all. The block must not communicate."""
        failure = None
        try:
            yield
        except TruezeroError as error:
            failure = error
        reports = self.all_gather_object(activity, failure and (type(failure), str(failure)))
        if failure:
            raise failure
        for rank, report in enumerate(reports):
            if report:
                raise report[0](f"On rank {rank}: {report[1]}")

    def _forget(self, flat: FlatParam) -> None:
        self.schedulers.pop(flat, None)
        self.calls.pinned.pop(flat, None)
        self.world.coordinator.forecast.forget()
        if self.sharded_patches and not self.schedulers:
            patches, self.sharded_patches = self.sharded_patches, None
            patches.close()
        if self.managed_patches and self.registry.is_empty:
            patches, self.managed_patches = self.managed_patches, None
            patches.close()


runtime = Runtime()
info_of = runtime.registry.get
