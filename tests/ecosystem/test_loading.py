"""`from_pretrained` at stage 3 scatters rank 0's weights, and gathers none."""

import pytest
import torch
import transformers
from ecosystem import jobs

from support.ranks import run_ranks
from support.training import weights
from truezero.core.runtime import runtime
from truezero.zero import overwriting

slow = pytest.mark.slow


class Doubling(transformers.LlamaForCausalLM):
    """One module loads in its own way, and reads a weight that was loaded before."""

    def __init__(self, config):
        super().__init__(config)

        def double(module, state, prefix, *_):
            state[prefix + "weight"] = 2 * state[prefix + "weight"] + self.model.embed_tokens.weight[0]

        self.model.norm.register_load_state_dict_pre_hook(double)


class DoublingInABlock(transformers.LlamaForCausalLM):
    """One module's loader opens a block of its own, on the only rank."""

    def __init__(self, config):
        super().__init__(config)

        def double(module, state, prefix, *_):
            import deepspeed

            with deepspeed.zero.GatheredParameters([weight := self.model.embed_tokens.weight], modifier_rank=0):
                weight.data.copy_(2 * weight.data)

        self.model.norm.register_load_state_dict_pre_hook(double)


def loaded(path, ranks, settings, kind=transformers.AutoModelForCausalLM, **options):
    def script():
        overwriting._MOST_PENDING = 1000
        told = transformers.integrations.HfDeepSpeedConfig(settings)
        model = kind.from_pretrained(path, **options)
        assert told.is_zero3() and all(hasattr(param, "ds_id") for param in model.parameters())
        return weights(model)

    return run_ranks(script, ranks)


@pytest.mark.parametrize(
    ("tied", "ranks", "zero"),
    [
        (True, 3, {}),
        pytest.param(False, 4, {"mics_shard_size": 2}, marks=slow),
        pytest.param(False, 2, {"offload_param": {"device": "cpu"}}, marks=slow),
        pytest.param(True, 2, {"offload_param": {"device": "nvme"}}, marks=slow),
        pytest.param(True, 1, {}, marks=slow),
    ],
)
def test_every_rank_has_the_files_weights(tmp_path, tied, ranks, zero):
    path = jobs.pretrained(tmp_path, tie_word_embeddings=tied)
    want = weights(transformers.AutoModelForCausalLM.from_pretrained(path))
    if zero.get("offload_param") == {"device": "nvme"}:
        zero = {"offload_param": {"device": "nvme", "nvme_path": str(tmp_path)}}
    for got in loaded(path, ranks, {"zero_optimization": {"stage": 3} | zero}):
        jobs.assert_same(got, want, 0)


@slow
def test_a_weight_costs_few_collectives(tmp_path):
    def script():
        told = transformers.integrations.HfDeepSpeedConfig({"zero_optimization": {"stage": 3}})
        model = transformers.AutoModelForCausalLM.from_pretrained(path)
        return told.is_zero3() and runtime.world.watchdog.collectives.total() / len(list(model.parameters()))

    path = jobs.pretrained(tmp_path, num_hidden_layers=8)
    assert 1 < run_ranks(script)[0] < 5


@slow
def test_weights_are_rounded_once_to_the_models_dtype(tmp_path):
    path = jobs.pretrained(tmp_path)
    want = weights(transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16))
    settings = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}
    jobs.assert_same(loaded(path, 2, settings, dtype=torch.bfloat16)[1], want, 0)


def test_a_modules_own_loader_sees_what_was_loaded_before(tmp_path):
    path = jobs.pretrained(tmp_path)
    want = weights(transformers.AutoModelForCausalLM.from_pretrained(path))
    want["model.norm.weight"] = 2 * want["model.norm.weight"] + want["model.embed_tokens.weight"][0]
    for got in loaded(path, 2, {"zero_optimization": {"stage": 3}}, Doubling):
        jobs.assert_same(got, want, 0)


@slow
def test_a_modules_own_loader_may_open_a_block(tmp_path):
    path = jobs.pretrained(tmp_path)
    want = weights(transformers.AutoModelForCausalLM.from_pretrained(path))
    want["model.embed_tokens.weight"] *= 2
    jobs.assert_same(loaded(path, 1, {"zero_optimization": {"stage": 3}}, DoublingInABlock)[0], want, 0)
