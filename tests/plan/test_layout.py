from hypothesis import given, settings
from hypothesis import strategies as st

from truezero.plan.layout import ALIGNMENT, ExpertLayout, Layout

seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(st.lists(st.integers(0, 300), min_size=1, max_size=6), st.integers(1, 9))
def test_every_element_has_one_owner_at_its_place_in_the_buffer(numels, ranks):
    layout = Layout(numels, ranks)
    positions = list(range(layout.numel))
    assert layout.numel == layout.shard_numel * ranks
    assert layout.shard_numel % ALIGNMENT == 0
    assert layout.numel - sum(numels) <= ALIGNMENT * (len(numels) + ranks)
    taken = []
    for index, numel in enumerate(numels):
        tensor, pieces = positions[layout.span(index)], [layout.piece(index, rank) for rank in range(ranks)]
        assert len(tensor) == numel and layout.offsets[index] % ALIGNMENT == 0
        assert [at for piece in pieces for at in tensor[piece.in_tensor]] == tensor
        for rank, piece in enumerate(pieces):
            assert positions[layout.shard(rank)][piece.in_shard] == tensor[piece.in_tensor]
        taken += tensor
    assert len(taken) == len(set(taken))


@seeded
@given(st.lists(st.integers(1, 150), min_size=1, max_size=4), st.integers(2, 4), st.integers(1, 3))
def test_a_rank_owns_one_run_of_each_tensor_within_its_expert_shard(sizes, expert_shards, sharers):
    ranks = expert_shards * sharers
    layout, taken = ExpertLayout([size * expert_shards for size in sizes], ranks, expert_shards), []
    assert layout.numel == layout.shard_numel * ranks >= layout.span(len(sizes) - 1).stop
    for index, size in enumerate(sizes):
        tensor = list(range(size * expert_shards))
        owned = [tensor[layout.piece(index, rank).in_tensor] for rank in range(ranks)]
        assert sorted(at for run in owned for at in run) == tensor and 0 in owned[layout.first_owner(index)]
        assert all(at // size == rank % expert_shards for rank, run in enumerate(owned) for at in run)
        taken += [offset + at for offset, run in layout.runs(index) for at in range(run.stop - run.start)]
    assert len(taken) == len(set(taken)) == sum(layout.numels) and max(taken) < layout.numel
