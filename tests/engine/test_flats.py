"""The states of a flat, and placements that differ from one flat to the next."""

import dataclasses

import pytest

from support.pool import pooled
from support.training import Stack, config, on_ranks, parity, start
from truezero.core.flat_param import FlatState
from truezero.core.runtime import info_of
from truezero.core.unsharded import Precision
from truezero.distributed.mesh import DATA_PARALLEL
from truezero.semantics.writes import writes_of
from truezero.sharding import model as sharding


def gathering_flat():
    engine = start(Stack(), config(3))
    flat = info_of(engine.head.weight).flat
    assert flat.state is FlatState.SHARDED
    flat.set_requested(Precision.EXACT)
    flat.start_all_gather(Precision.EXACT)
    return engine, flat


@pooled
def test_a_flat_goes_through_its_states():
    _engine, flat = gathering_flat()
    seen = [flat.state]
    for transition in (flat.wait, flat.unshard, flat.unshard, flat.reshard, flat.reshard, flat.drop_buffer):
        transition()
        seen.append(flat.state)
    expected = "GATHERING CACHED UNSHARDED UNSHARDED UNSHARDED CACHED SHARDED"
    assert [state.name for state in seen] == expected.split()


@pytest.mark.parametrize("calls", ["unshard", "reshard", "wait unshard drop_buffer", "drop_buffer unshard"])
@pooled
def test_a_transition_from_the_wrong_state_raises(calls):
    _engine, flat = gathering_flat()
    *allowed, wrong = calls.split()
    for name in allowed:
        getattr(flat, name)()
    with pytest.raises(AssertionError, match=f"is {flat.state.name}, not"):
        getattr(flat, wrong)()
    flat.wait()


def test_each_flat_follows_its_own_placement(monkeypatch):
    """On a 2 x 2 mesh: sharded over one axis, over both, over none, and persistent."""
    changes = [
        {"shard_axes": DATA_PARALLEL, "replica_axes": ()},
        {"shard_axes": (), "replica_axes": DATA_PARALLEL, "persistent": True},
        {"persistent": True},
        {},
    ]

    def mixed_plan(*args, make_plan=sharding.make_plan, **kwargs):
        plan = make_plan(*args, **kwargs)
        flats = [
            dataclasses.replace(flat, placement=dataclasses.replace(flat.placement, **change))
            for flat, change in zip(plan.flats, changes, strict=True)
        ]
        return dataclasses.replace(plan, flats=flats)

    def run():
        engine = parity(Stack, config(3, accumulation=2, clip=0.1, mics_shard_size=2))
        assert [flat.shard_group.size for flat in engine._sharded.flats] == [4, 1, 2, 2]

    monkeypatch.setattr(sharding, "make_plan", mixed_plan)
    on_ranks(run, 4)


@pooled
def test_a_buffer_cannot_be_dropped_while_a_block_is_being_committed():
    _engine, flat = gathering_flat()
    with writes_of(flat).declaring(flat.infos), pytest.raises(AssertionError, match="is DECLARED, not"):
        flat.drop_buffer()
