"""A Llama with random weights in bitsandbytes' 4-bit layers, and peft's LoRA on all of those."""

import contextlib
import warnings

import bitsandbytes
import peft
import torch
import transformers
from torch import nn
from transformers.integrations import replace_with_bnb_linear

RANK = 16


def build(sizes, device, loading=None):
    """Quantises one weight at a time inside the context `loading`, as `from_pretrained` does."""
    config = transformers.LlamaConfig(**sizes, use_cache=False, max_position_embeddings=1 << 17)
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_quant_storage=torch.bfloat16,
    )
    with torch.device("meta"):
        model = replace_with_bnb_linear(transformers.LlamaForCausalLM(config), ["lm_head"], quantization)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    with loading or contextlib.nullcontext():
        for module in model.modules():
            if (empty := getattr(module, "weight", None)) is not None:
                module.weight = _random_like(empty, device)
    model.is_loaded_in_4bit = True  # peft chooses its layers by this.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules="all-linear"))
    for name, param in model.named_parameters():
        if "lora_B" in name:  # With zeros, half of the adapters would get no gradient in the first step.
            nn.init.normal_(param, std=0.002)
    return model.train()


def _random_like(empty, device):
    values = torch.empty(empty.shape, dtype=torch.bfloat16, device=device)
    values = values.normal_(std=0.02) if values.ndim == 2 else values.fill_(1)
    if isinstance(empty, bitsandbytes.nn.Params4bit):
        return bitsandbytes.nn.Params4bit(values, requires_grad=False, **vars(empty)).to(device)
    return nn.Parameter(values)
