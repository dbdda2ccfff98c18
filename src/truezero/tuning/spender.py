"""Puts spare memory to use, and frees it again. Any rank may free its own at any moment."""

from collections.abc import Mapping

from truezero import torch_private
from truezero.distributed.coordinator import Phase, RequestKind
from truezero.execution.runtime import runtime
from truezero.optim.state import ShardedState
from truezero.params.flat_param import FlatParam
from truezero.params.storage import MemoryTier, StorageTier, is_bulky, is_plain
from truezero.plan.spending import Spending, sums_exactly
from truezero.sharding.model import ShardedModel
from truezero.tuning.activations import KeptActivations

# Flats in the order in which they get memory, with the bytes that each takes.
_Costs = Mapping[FlatParam, int]


class Spender:
    """Carries out a `Spending`. It does not refer to the `ShardedModel`, so that `release_local` can outlive that."""

    def __init__(self, model: ShardedModel, state: ShardedState) -> None:
        self.activations = KeptActivations()
        self._flats, self._scheduler, self._grads = model.flats, model.scheduler, model.grads
        self._settings, self._accumulation, self._state = model.settings, model.accumulation, state
        self._on_device, self._backlog = model.storage.on_device, runtime.executor.backlog
        # For each flat whose state has come back to the device: where the config keeps its master and the rest.
        self._homes: dict[FlatParam, tuple[StorageTier, StorageTier | None]] = {}

    def wanted(self) -> Spending:
        in_flight = [flat.grad.bytes_in_flight for flat in self._trained() if flat.grad.can_finish_alone]
        return Spending(
            weights=sum(self._weights().values()),
            gradients=sum(self._sums().values()),
            activations=self.activations.wanted,
            state=sum(self._offloaded().values()),
            backlog=sum(in_flight) if self._settings.zero.stage >= 2 else 0,
        )

    def spend(self, spending: Spending) -> Spending:
        """Call this between steps, with nothing spent. Returns what is taken, which is whole flats."""
        weights = _first_that_fit(self._weights(), spending.weights)
        sums = _evenly_spread(self._sums(), spending.gradients)
        state = _first_that_fit(self._offloaded(), spending.state)
        self._scheduler.retain(weights)
        self._grads.summed_locally = set(sums)
        self.activations.allowance, self._backlog.room = spending.activations, spending.backlog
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
        self.activations.drop()
        self._backlog.room = 0
        self._backlog.finish()
        for flat in self._scheduler.retain(()):
            if flat.buffer and not flat.in_use and not flat.writes.find():
                flat.drop_buffer()
        self.return_state()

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

    def _weights(self) -> _Costs:
        """Those that forward needs first come first: the config's own limits favour the last."""
        return {
            flat: flat.layout.numel * flat.dtype.itemsize
            for flat in self._flats
            if flat.placement.is_gathered_in_passes and (flat.shard_group.size > 1 or not flat.master.is_on_device)
        }

    def _sums(self) -> _Costs:
        if not sums_exactly(self._settings) or self._accumulation.length == 1:
            return {}
        flats = (flat for flat in self._trained() if not flat.placement.is_spread)
        return {flat: flat.layout.numel * flat.grad.dtype.itemsize for flat in flats}

    def _trained(self) -> list[FlatParam]:
        return [flat for flat in self._grads.flats if any(info.was_trained for info in flat.infos)]

    def _offloaded(self) -> _Costs:
        costs = {}
        for flat in self._flats:
            state = [(key, value) for info in flat.infos for key, value in info.state.values.items()]
            # torch takes a step count on any device. Another scalar may have to be beside its parameter.
            is_movable = all(key == "step" or is_bulky(value) or not is_plain(value) for key, value in state)
            # Replicas must all update with the same kernel, and one rank alone may have to move its state back.
            if is_movable and flat.replica_group.size == 1 and not _is_at_home_on_device(flat):
                is_trained = flat.takes_grads and any(info.was_trained for info in flat.infos)
                gradient = flat.layout.shard_numel * flat.grad.dtype.itemsize if is_trained else 0
                moments = sum(value.nbytes for _, value in state if is_bulky(value))
                costs[flat] = flat.master.stored.nbytes + gradient + moments
        return costs


def _first_that_fit(costs: _Costs, room: int) -> _Costs:
    taken = {}
    for flat, nbytes in costs.items():
        if nbytes <= room:
            taken[flat], room = nbytes, room - nbytes
    return taken


def _evenly_spread(costs: _Costs, room: int) -> _Costs:
    """So that the flats that are still reduced keep the link busy all through backward."""
    total, passed, used, taken = sum(costs.values()), 0, 0, {}
    for flat, nbytes in costs.items():
        passed += nbytes
        if used + nbytes <= room * passed // total:
            taken[flat], used = nbytes, used + nbytes
    return taken


def _is_at_home_on_device(flat: FlatParam) -> bool:
    return isinstance(flat.master.tier, MemoryTier) and flat.master.tier.device == flat.device
