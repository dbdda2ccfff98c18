import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from truezero.sharding.halves import Halves
from truezero.sharding.layout import ALIGNMENT, Layout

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
@given(st.integers(0, 0xFFFF))
@example(0)
@example(0x7FFF)
@example(0x8000)
@example(0x8001)
def test_halves_give_back_every_bit_and_round_as_torch_does(low):
    master = ((torch.arange(-0x8000, 0x8000, dtype=torch.int32) << 16) | low).view(torch.float32)
    weights = torch.empty_like(master, dtype=torch.bfloat16)
    halves, numbers = Halves(weights, master), ~master.isnan()
    assert torch.equal(weights[numbers], master.bfloat16()[numbers])
    assert torch.equal(halves.read()[numbers].view(torch.int32), master[numbers].view(torch.int32))
    assert halves.read()[~numbers].isnan().all()
    assert torch.equal(halves.read(slice(5, 900)), master[5:900])
