"""Tiny random models of many transformers families, each with a maker of batches.

`FAMILIES[name].build()` gives a model in training mode with the family's own dropout, and `.batch(rank, step)` the
keywords with which it returns a `loss`. Call `.load()` before ranks are forked, so that its code is imported only once.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import transformers

VOCABULARY, IMAGE_TOKEN = 61, 60


@dataclass(frozen=True)
class Family:
    kind: str
    class_name: str
    settings: dict
    inputs: Callable

    def load(self):
        return getattr(transformers, self.class_name)

    def build(self, **overrides):
        model_class = self.load()
        return model_class(model_class.config_class(**copy.deepcopy(self.settings | overrides))).train()

    def batch(self, rank, step):
        return self.inputs(torch.Generator().manual_seed(1000 * step + rank))

    def loss(self, model, rank, step):
        """Seeded, so that a rank and the plain process draw the same dropout masks and skip the same layers."""
        torch.manual_seed(1000 * step + rank)
        np.random.seed(1000 * step + rank)
        return model(**self.batch(rank, step)).loss


def _tokens(generator, length=8):
    return torch.randint(3, IMAGE_TOKEN, (2, length), generator=generator)


def _pixels(generator):
    return torch.randn(2, 3, 16, 16, generator=generator)


def text(generator):
    tokens = _tokens(generator)
    return {"input_ids": tokens, "labels": tokens}


def translation(generator):
    return {"input_ids": _tokens(generator), "labels": _tokens(generator, 5)}


def images(generator):
    return {"pixel_values": _pixels(generator), "labels": torch.randint(2, (2,), generator=generator)}


def waveforms(generator):
    return {"input_values": torch.randn(2, 200, generator=generator), "labels": _tokens(generator, 3)}


def spectrograms(generator):
    return {"input_features": torch.randn(2, 6, 12, generator=generator), "labels": _tokens(generator, 5)}


def captioned_images(generator):
    return {"input_ids": _tokens(generator), "pixel_values": _pixels(generator), "return_loss": True}


def text_with_images(generator):
    tokens = _tokens(generator)
    tokens[:, 1:5] = IMAGE_TOKEN
    return {"input_ids": tokens, "labels": tokens, "pixel_values": _pixels(generator)}


_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_ENCODER = _TOKENS | _LAYERS | {"max_position_embeddings": 32}
_DECODER = _ENCODER | {"num_key_value_heads": 1, "use_cache": False}
_EXPERTS = _DECODER | {"num_experts_per_tok": 1, "output_router_logits": True}
_STATE_SPACE = _TOKENS | {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4, "use_cache": False}
_VISION = _LAYERS | {"image_size": 16, "patch_size": 8}
_T5 = _TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
_BOTH_SIDES = (
    _TOKENS
    | {"d_model": 16, "decoder_start_token_id": 1, "use_cache": False}
    | {
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 24, "layerdrop": 0.3}.items()
    }
)

FAMILIES = {
    "llama": Family("decoder", "LlamaForCausalLM", _DECODER, text),
    "gpt2": Family(
        "decoder",
        "GPT2LMHeadModel",
        _TOKENS | {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32, "use_cache": False},
        text,
    ),
    "gemma2": Family("decoder", "Gemma2ForCausalLM", _DECODER | {"head_dim": 8, "sliding_window": 4}, text),
    "bert": Family("encoder", "BertForMaskedLM", _ENCODER, text),
    "albert": Family("encoder", "AlbertForMaskedLM", _ENCODER | {"embedding_size": 8}, text),
    "deberta_v2": Family(
        "encoder",
        "DebertaV2ForMaskedLM",
        _ENCODER | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
        text,
    ),
    "t5": Family("encoder-decoder", "T5ForConditionalGeneration", _T5 | {"use_cache": False}, translation),
    "bart": Family(
        "encoder-decoder", "BartForConditionalGeneration", _BOTH_SIDES | {"max_position_embeddings": 32}, translation
    ),
    "mixtral": Family("mixture of experts", "MixtralForCausalLM", _EXPERTS | {"num_local_experts": 4}, text),
    "qwen2_moe": Family(
        "mixture of experts",
        "Qwen2MoeForCausalLM",
        _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
        text,
    ),
    "switch_transformers": Family(
        "mixture of experts",
        "SwitchTransformersForConditionalGeneration",
        _T5
        | {"num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
        | {"num_experts": 12, "use_cache": False},
        translation,
    ),
    "mamba": Family("state space", "MambaForCausalLM", _STATE_SPACE, text),
    "mamba2": Family(
        "state space",
        "Mamba2ForCausalLM",
        _STATE_SPACE | {"num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 4},
        text,
    ),
    "vit": Family("vision", "ViTForImageClassification", _VISION, images),
    "resnet": Family(
        "vision",
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"},
        images,
    ),
    "swin": Family(
        "vision",
        "SwinForImageClassification",
        {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 2},
        images,
    ),
    "wav2vec2": Family(
        "speech",
        "Wav2Vec2ForCTC",
        _TOKENS
        | _LAYERS
        | {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3), "ctc_loss_reduction": "mean"}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "mask_time_length": 2},
        waveforms,
    ),
    "whisper": Family(
        "speech",
        "WhisperForConditionalGeneration",
        _BOTH_SIDES
        | {"num_mel_bins": 6, "max_source_positions": 6, "max_target_positions": 32, "begin_suppress_tokens": None},
        spectrograms,
    ),
    "clip": Family(
        "vision-language",
        "CLIPModel",
        {"text_config": _ENCODER, "vision_config": _VISION, "projection_dim": 8},
        captioned_images,
    ),
    "llava": Family(
        "vision-language",
        "LlavaForConditionalGeneration",
        {
            "text_config": _DECODER | {"model_type": "llama"},
            "vision_config": _VISION | {"model_type": "clip_vision_model"},
            "image_token_index": IMAGE_TOKEN,
            "image_seq_length": 4,
        },
        text_with_images,
    ),
}
