"""Each kind of experts in transformers equals one process, with each way of computing them."""

import pytest

from support.experts import mixture, next_token, spread, tokens_travelling
from support.pool import pooled
from support.training import parity

LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 6}
GROUPED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
FAMILIES = {
    "mixtral": {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
    "qwen2_moe": {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3_moe": {},
    "qwen3_next": DELTA | {"num_experts": 4, "layer_types": ["linear_attention", "full_attention"]},
    "olmoe": {"num_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "phimoe": {"num_local_experts": 4, "router_jitter_noise": 0.0, "input_jitter_noise": 0.0},
    "deepseek_v3": GROUPED | LATENT | {"num_key_value_heads": 4},
    "glm4_moe": GROUPED,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 5},  # Transposed, interleaved and biased.
    "nemotron_h": {  # No gate.
        "layers_block_type": ["attention", "moe"],
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 16,
    },
}


@pytest.mark.parametrize(
    "name", [name if name == "gpt_oss" else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
@pooled(ranks=2)
def test_equals_one_process(name):
    with tokens_travelling():
        parity(mixture(name, reentrant=False, **FAMILIES[name]), spread(2, clip=0.5), next_token, steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["eager", "batched_mm", "grouped_mm"])
@pooled(ranks=2)
def test_the_models_own_kernels_compute(kernels):
    engine = parity(mixture(experts_implementation=kernels), spread(2, 2), next_token, steps=2)
    assert engine.module.config._experts_implementation == kernels
