"""peft's merge and unmerge, with and without a gather around them."""

import contextlib

import peft
import pytest
from weights.twins import everywhere, run_scenario, small

from support.pool import pooled
from support.training import close, squared
from truezero.zero import GatheredParameters


def with_adapters():
    adapters = peft.LoraConfig(r=2, target_modules=["blocks.0.0", "blocks.1.2", "head"], init_lora_weights=False)
    return peft.get_peft_model(small(), adapters)


def merging(around, **options):
    def merge(model):
        with around(model):
            model.merge_adapter(**options)

    def unmerge(model):
        with around(model):
            model.unmerge_adapter()

    def merge_and_unmerge(twins):
        before = squared(twins.engine, 0, 0).detach()
        twins.edit(merge)
        twins.check_forward()
        twins.check_weights()
        close(squared(twins.engine, 0, 0).detach(), before, 0.01)
        twins.edit(unmerge)

    return merge_and_unmerge


MERGES = {
    "bare": merging(lambda model: contextlib.nullcontext()),
    "gathered": merging(lambda model: GatheredParameters(model.parameters())),
    "with a modifier": merging(lambda model: GatheredParameters(model.parameters(), modifier_rank=0), safe_merge=True),
}


@everywhere
@pytest.mark.parametrize("way", MERGES)
@pooled
def test_merge_and_unmerge(way, settings, ranks):
    run_scenario(MERGES[way], settings, build=with_adapters)
