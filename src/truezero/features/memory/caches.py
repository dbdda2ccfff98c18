"""Puts spare memory to use, and frees it again. A rank frees it alone, while the others serve its reductions."""

from collections.abc import Mapping

from truezero import torch_private
from truezero.core.flat_param import FlatParam
from truezero.core.gather_scheduler import GatherScheduler
from truezero.core.runtime import runtime
from truezero.core.storage import MemoryTier, StorageTier, is_bulky, is_plain
from truezero.distributed.coordinator import Phase, RequestKind
from truezero.features.memory.kept_activations import KeptActivations
from truezero.features.memory.ladder import Spending
from truezero.features.memory.uses import FlatFacts, full_cost
from truezero.optim.state import ShardedState
from truezero.sharding.model import ShardedModel

# Flats in the order in which they get memory, with the bytes that each takes.
_Costs = Mapping[FlatParam, int]


class CacheManager:
    """Carries out a `Spending`. It does not refer to the `ShardedModel`, so that `release_local` can outlive that."""

    def __init__(self, model: ShardedModel, state: ShardedState) -> None:
        self.activations = KeptActivations()
        self._flats, self._scheduler, self._grads = model.flats, model.scheduler, model.grads
        self._settings, self._step_state, self._state = model.settings, model.step_state, state
        self._on_device, self._pending = model.storage.on_device, runtime.executor.pending_reductions
        # For each flat whose state has come back to the device: where the config keeps its master and the rest.
        self._homes: dict[FlatParam, tuple[StorageTier, StorageTier | None]] = {}

    def facts(self) -> dict[FlatParam, FlatFacts]:
        """Call this with nothing spent."""
        return {flat: _facts_of(flat) for flat in self._flats}

    def spend(self, spending: Spending) -> Spending:
        """Call this between steps, with nothing spent. Returns what is taken, which is whole flats.

        The activations' allowance changes from unit to unit, so the caller sets it.
        """
        length = self._step_state.length
        costs = {
            flat: full_cost(facts, flat.mesh.shape, self._settings, length) for flat, facts in self.facts().items()
        }
        # The weights that forward needs first come first: the config's own limits favour the last.
        weights = _first_that_fit({flat: cost.weights for flat, cost in costs.items()}, spending.weights)
        sums = _evenly_spread({flat: cost.gradients for flat, cost in costs.items()}, spending.gradients)
        state = _first_that_fit({flat: cost.state for flat, cost in costs.items()}, spending.state)
        self._scheduler.retain(weights)
        self._grads.summed_locally = set(sums)
        self._pending.room = spending.overlap
        for flat in state:
            self._homes[flat] = flat.master.tier, flat.grad.tier if flat.takes_grads else None
            self._relocate(flat, self._on_device, self._on_device)
        return spending._replace(weights=sum(weights.values()), gradients=sum(sums.values()), state=sum(state.values()))

    def give_back(self) -> None:
        """Locally summed gradients are reduced first, with the other ranks' help."""
        summed, self._grads.summed_locally = self._grads.summed_locally, set()
        self.release_local()
        if pending := [flat for flat in self._grads.flats if flat in summed and flat.grad.unreduced_grads]:
            with runtime.executor.scope(Phase.AFTER_USE, "giving memory back"):
                for flat in pending:  # A round each, so that no rank needs buffers for all of them at once.
                    runtime.executor.request(RequestKind.REDUCE, flat, flat.grad.request())
                    runtime.executor.flush()

    def release_local(self) -> None:
        """Give back all that needs no other rank."""
        self.drop()
        self._pending.finish()
        self.return_state()

    def drop(self) -> None:
        """Free the kept activations and weights. This is safe even inside an allocation."""
        self.activations.drop()
        self._pending.room = 0
        for flat in self._scheduler.retain(()):
            drop_if_unused(flat, self._scheduler)

    def return_state(self) -> None:
        """Move offloaded state back to where the config keeps it."""
        while self._homes:
            flat, homes = self._homes.popitem()
            self._relocate(flat, *homes)

    def _relocate(self, flat: FlatParam, master_tier: StorageTier, other_tier: StorageTier | None) -> None:
        with torch_private.unobserved():
            flat.master.set_tier(master_tier)
            if flat.takes_grads and other_tier:
                flat.grad.set_tier(other_tier)
                for info in flat.infos:
                    self._state.store(info, info.state.values)


def drop_if_unused(flat: FlatParam, scheduler: GatherScheduler) -> None:
    """A buffer with writes stays, since committing them needs the other ranks."""
    if flat.buffer and not flat.in_use and flat not in scheduler.unsharding and not flat.writes.find():
        flat.drop_buffer()


def _facts_of(flat: FlatParam) -> FlatFacts:
    is_trained, tier = flat.takes_grads and any(info.was_trained for info in flat.infos), flat.master.tier
    state = [(key, value) for info in flat.infos for key, value in info.state.values.items()]
    # torch takes a step count on any device. Another scalar may have to be beside its parameter.
    is_movable = all(key == "step" or is_bulky(value) or not is_plain(value) for key, value in state)
    return FlatFacts(
        flat.plan,
        is_trained,
        is_offloaded=not (isinstance(tier, MemoryTier) and tier.device == flat.device),
        moment_bytes=sum(value.nbytes for _, value in state if is_bulky(value)) if is_movable else None,
        wire_itemsize=flat.grad.wire_itemsize if is_trained else 0,
        reduces_in_one_launch=is_trained and flat.grad.can_finish_alone,
    )


def _first_that_fit(costs: _Costs, room: int) -> _Costs:
    taken = {}
    for flat, nbytes in costs.items():
        if 0 < nbytes <= room:
            taken[flat], room = nbytes, room - nbytes
    return taken


def _evenly_spread(costs: _Costs, room: int) -> _Costs:
    """Take flats at even distances, so that those that are still reduced keep the link busy all through backward."""
    total, passed, used, taken = sum(costs.values()), 0, 0, {}
    for flat, nbytes in costs.items():
        passed += nbytes
        if nbytes and used + nbytes <= room * passed // total:
            taken[flat], used = nbytes, used + nbytes
    return taken
