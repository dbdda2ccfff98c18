"""Split, chunked and tiled, each family equals one process or is refused by name."""

from unittest import mock

import pytest

import truezero
from support.language import equals_one_process, language_model, settings
from support.pool import pooled
from support.training import start
from truezero.errors import ConfigError

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "output_router_logits": True}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 6}
# By family: its settings, and the class that needs the gathered sequence.
FAMILIES = {
    "qwen3": ({}, None),
    "qwen2": ({"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}, None),
    "gemma2": ({"sliding_window": 5, "attention": "eager"}, None),
    "gemma3_text": ({"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}, None),
    "phi3": ({}, None),
    "olmo2": ({}, None),
    "cohere": ({}, None),
    "gpt2": (dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0), None),
    "gpt_neox": ({}, None),
    "mixtral": (EXPERTS | {"num_local_experts": 4, "router_aux_loss_coef": 0.5}, None),
    "qwen3_moe": (EXPERTS | {"num_experts": 4, "router_aux_loss_coef": 0.5}, None),
    "gpt_oss": (EXPERTS | {"num_local_experts": 4, "sliding_window": 5}, None),  # A sink for each head.
    "deepseek_v3": (
        EXPERTS
        | LATENT
        | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
        | {"num_key_value_heads": 4},
        None,
    ),
    "qwen3_next": (
        EXPERTS | DELTA | {"num_experts": 4, "layer_types": ["linear_attention", "full_attention"]},
        "Qwen3NextGatedDeltaNet",
    ),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, "Lfm2ShortConv"),
    "bamba": (MAMBA | {"attn_layer_indices": [1]}, "BambaMixer"),
    "falcon_h1": (MAMBA | {"mamba_d_ssm": 64}, "FalconH1Mixer"),
    "jamba": ({"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}, "JambaMambaDecoderLayer"),
    # Its layers without rotary positions count the tokens themselves, which has an effect only from 8,192 on.
    "llama4_text": (
        {"num_local_experts": 2, "intermediate_size_mlp": 48, "no_rope_layers": [1, 0]},
        "Llama4TextAttention",
    ),
}
QUICK = ("gpt_oss", "qwen3_next")
SPLIT = settings(clip=0.5, sequence_parallel=3, chunked_loss=9, tiled_mlp=9)


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
@pooled(ranks=3)
def test_equals_one_process(name):
    changes, gathered = FAMILIES[name]
    with mock.patch.object(truezero.log, "warn") as warn:
        equals_one_process(language_model(name, reentrant=False, **changes), SPLIT, "left padded", length=23)
    told = [call.args[0].partition(" cannot work on a slice")[0] for call in warn.call_args_list]
    assert told == ([gathered] if gathered else [])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "block"), [("mamba", "MambaBlock"), ("bloom", "BloomBlock"), ("rwkv", "RwkvBlock")])
@pooled(ranks=3)
def test_is_refused_by_name_and_trains_without_the_split(name, block):
    with pytest.raises(ConfigError, match=f"sequence_parallel cannot split .*: {block} mixes tokens"):
        start(language_model(name)(), SPLIT)
    equals_one_process(language_model(name), settings(clip=0.5, chunked_loss=9, tiled_mlp=9))
