from hypothesis import given, settings
from hypothesis import strategies as st

from truezero.plan.layout import ALIGNMENT, Layout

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
