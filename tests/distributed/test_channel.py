import pytest
import torch.distributed as dist

from support.ranks import run_ranks
from truezero.core.runtime import runtime
from truezero.distributed import group


@pytest.mark.parametrize("direct_ranks", [8, 1], ids=["sends", "collective"])
def test_values_of_any_length_reach_every_rank(monkeypatch, direct_ranks):
    def run():
        return [runtime.all_gather_object("testing", "x" * length * dist.get_rank()) for length in (1, 200, 100_000)]

    monkeypatch.setattr(group, "DIRECT_RANKS", direct_ranks)
    want = [["x" * length * rank for rank in range(3)] for length in (1, 200, 100_000)]
    assert run_ranks(run, 3) == [want] * 3
