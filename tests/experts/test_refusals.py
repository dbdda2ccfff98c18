"""What cannot work with spread experts stops, and says why."""

import pytest
import torch

from support.experts import experts_of, mixture, next_token, spread
from support.language import language_model
from support.pool import pooled
from support.training import seeded, start
from truezero.config import load_settings
from truezero.errors import ConfigError, UsageError

QWEN, LLAMA = mixture(), language_model()


def changed(change):
    def build():
        change(experts_of(model := QWEN()))
        return model

    return build


REFUSED = {
    "autoep_size is 3, which does not divide the 2 ranks": (QWEN, spread(3)),
    "does not divide the 5 experts of model.layers.0.mlp.experts": (mixture(num_experts=5), spread(2)),
    "1 ranks of mics_shard_size": (QWEN, spread(2, mics_shard_size=1)),
    "finds no module with transformers' experts interface in LlamaForCausalLM": (LLAMA, spread(2)),
    "a parametrization": (
        changed(lambda each: torch.nn.utils.parametrizations.weight_norm(each, "down_proj")),
        spread(2),
    ),
    "cannot tell whether": (changed(lambda each: each.add_module("norm", torch.nn.RMSNorm(8))), spread(2)),
}


@pytest.mark.parametrize("message", REFUSED)
@pooled(ranks=2)
def test_at_the_start(message):
    build, settings = REFUSED[message]
    with pytest.raises(ConfigError, match=message):
        start(build(), settings)


@pooled(ranks=2)
def test_a_reward_model_without_experts_may_have_the_same_config():
    assert next_token(start(LLAMA(), spread(2), None), 0, 0).isfinite()


@pooled(ranks=2)
def test_second_derivatives_and_weights_that_changed_since_forward():
    engine = start(seeded(QWEN), spread(2))
    with pytest.raises(UsageError, match="no second derivatives"):
        engine.backward(next_token(engine, 0, 0), create_graph=True)
    loss = next_token(engine, 0, 0)
    with torch.no_grad():
        experts_of(engine.module, 1).down_proj.mul_(2)
    with pytest.raises(UsageError, match="modified by an inplace operation"):
        engine.backward(loss)


@pytest.mark.parametrize(
    "block",
    [
        {"top_k": 4},
        {"score_func": "sigmoid"},
        {"route_norm": False},
        {"route_scale": 2.5},
        {"load_balance_coeff": 0.001},
        {"expert_tensor_parallel_size": 2},
    ],
    ids=lambda block: next(iter(block)),
)
def test_keys_that_would_change_the_maths(block):
    with pytest.raises(ConfigError, match=next(iter(block))):
        load_settings({"expert_parallel": {"enabled": True, "autoep_size": 2} | block})
    assert load_settings({"expert_parallel": {"enabled": False, "autoep_size": 2} | block}).expert_ranks == 1


def test_deepspeeds_defaults_and_presets_are_accepted():
    usual = {"preset_model": "mixtral", "use_grouped_mm": False, "comm_backend": "deepep", "top_k": "auto"}
    usual |= {"route_norm": None, "route_scale": 1.0, "load_balance_coeff": None, "expert_tensor_parallel_size": 1}
    assert load_settings({"expert_parallel": {"enabled": True, "autoep_size": 4} | usual}).expert_ranks == 4
    assert load_settings({"expert_parallel": False}).expert_ranks == 1
    with pytest.raises(ConfigError, match='"enabled" is missing'):
        load_settings({"expert_parallel": {"autoep_size": 4}})
