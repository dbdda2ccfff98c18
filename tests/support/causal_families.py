"""A tiny model of each causal family in transformers, made by shrinking the family's default config.

The defaults have most of a family's own features on. Each kind of layer is kept, windows become shorter than a test's
batch, and routers give their balance loss.
"""

import copy
import re

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

# These need other inputs than token ids, another package, or a config that shrinking does not give.
_LEFT_OUT = re.compile(
    "blt|cohere_compass_text|cpmant|dots3_note.*|flint|gemma3n|gemma4.*assistant|git|got_ocr2|musicgen.*|phi4_multimodal"
    "|kolibri1_1|qwen4_exp.*|reformer|xmod|zamba"
)
CAUSAL_FAMILIES = [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if not _LEFT_OUT.fullmatch(name)]
# For each number in a config: the first pattern that matches its name gives its new value.
_NUMBERS = {
    "pad_token_id": 0,
    "(bos|decoder_start)_token_id": 1,
    ".*(token_id|_index)": 2,
    ".*vocab_size.*": 61,
    "hidden_size|d_model|n_embd|emb_dim|embed_dim|word_embed_proj_dim|(.*_)?embedding_size|lru_width": 32,
    "hidden_size_per_layer_input|.*(lora|laurel)_rank|.*head_dim|.*head_size|kv_channels|d_head|.*_d_head": 8,
    "rotary_dim|.*(state_size|d_state|chunk_size|block_size)|.*dt_rank|time_step_rank": 4,
    ".*(intermediate|ffn|d_inner|n_inner|dff|ff_).*(size|dim|mlp).*|dff|d_inner|n_inner": 16,
    "indexer_kv_heads": 1,
    ".*(key_value|kv|key)_heads|num_query_groups": 2,
    "mamba_(n|num)_heads|n_mamba_heads": 8,
    ".*heads|n_head": 4,
    ".*(per_tok|per_token|top_?k|_k)": 2,
    ".*shared_experts?|(n|num_expert|topk)_group|.*n_groups": 1,
    "first_k_dense_replace|num_dense_layers|max_window_layers": 1,
    ".*experts|zero_expert_num": 4,
    ".*(sliding_window|window_size|attention_chunk_size|attention_window_size)(_size)?": 5,
    "max_position_embeddings|n_positions|max_seq_len": 64,
    "num_nextn_predict_layers|num_mtp_layers": 0,
    ".*(drop|jitter).*": 0.0,
    "initializer_range|init_std": 0.1,
    "(router_)?aux_loss_coef": 0.5,
}
_SWITCHES = {"use_cache": False, "output_router_logits": True, "is_decoder": True, "is_encoder_decoder": False}
# Sizes that some configs leave empty, and their models need.
_NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts")
_DERIVED = ("qk_head_dim", "per_layer_config")
_DEPTH = re.compile("num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers")
_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
# Features that are off by default, and sizes that must fit each other.
_CHANGES = {
    "gemma3n_text": _SHARED_KEYS | {"intermediate_size": 16, "activation_sparsity_pattern": [0.5, 0.0] * 2},
    "gemma4_text": _SHARED_KEYS | {"global_head_dim": 8},
    "gemma4_unified_text": _SHARED_KEYS | {"global_head_dim": 8},
    "bailing_hybrid": {"n_group": 1, "topk_group": 1},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 16, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "ernie4_5_moe": {"moe_layer_end_index": 1, "moe_layer_start_index": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "llama4_text": {"moe_layers": [0]},
    "mamba2": {"num_heads": 8},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "zaya": {"num_experts_per_tok": 1},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"]},
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
}


def _shrunk(config):
    given = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    depth = getattr(config, "num_hidden_layers", None)
    lists = {name: value for name, value in given.items() if isinstance(value, list | tuple) and len(value) == depth}
    kinds = {repr(kind): at for at, kind in reversed(list(enumerate(zip(*lists.values(), strict=True))))}
    kept = sorted(kinds.values())[:4] * (2 if len(kinds) == 1 else 1) or [0, 0]
    changes = {}
    for name, value in given.items():
        small = next((new for pattern, new in _NUMBERS.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = {key: each for key, each in value.to_dict().items() if key not in _DERIVED} | _shrunk(value)
        elif name in lists:
            changes[name] = [small if small and type(value[at]) is int else value[at] for at in kept]
        elif _DEPTH.fullmatch(name):
            changes[name] = len(kept)
        elif name in _SWITCHES:
            changes[name] = _SWITCHES[name]
        elif small is not None and ((type(value) in (int, float) and value) or (name in _NEEDED and value is None)):
            changes[name] = small
    if "kv_lora_rank" in changes:
        changes |= {"num_key_value_heads": 4}
    return {name: value for name, value in changes.items() if name not in _DERIVED} | _CHANGES.get(
        config.model_type, {}
    )


def tiny_family(name, attention=None, **changes):
    """A function that builds the family's tiny model, in training mode and with checkpointing."""
    config = transformers.AutoConfig.for_model(name, **_shrunk(transformers.AutoConfig.for_model(name)) | changes)

    def build():
        model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation=attention)
        if model.supports_gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return model.train()

    return build
