"""Tiny causal language models with four heads, and batches that are packed, padded or of odd length."""

import copy
import warnings

import torch
import transformers

# Loaded before ranks are forked, so that each need not load them again.
from transformers import LlamaForCausalLM  # noqa: F401

import truezero
from support.training import close, config, same_weights, seeded, sgd, start, train, train_plain

SIZES = {
    "vocab_size": 61,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "initializer_range": 0.2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "use_cache": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def language_model(family="llama", reentrant=None, attention=None, **changes):
    """A function that builds one. With `reentrant` true or false, it has gradient checkpointing of that kind."""
    settings = transformers.AutoConfig.for_model(family, **SIZES | changes)
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)]  # Imports its code.

    def build():
        model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(settings), attn_implementation=attention)
        if reentrant is not None:
            with warnings.catch_warnings(action="ignore"):
                model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model.train()

    return build


def text(source, step, layout="plain", length=24, device="cpu"):
    """The prompt has no labels, so the first slice has none either."""
    length -= layout == "odd"
    ids = torch.randint(3, 61, (3, length), generator=torch.Generator().manual_seed(1000 * step + source))
    inputs = {"input_ids": ids, "labels": ids.masked_fill(torch.arange(length) < length // 2 + 1 + source, -100)}
    if layout == "packed":
        inputs["position_ids"] = torch.cat([torch.arange(n) for n in (5, length - 13, 8)]).expand(3, -1)
    if layout == "left padded":
        inputs["attention_mask"] = (torch.arange(length) >= torch.tensor([[0], [3], [length // 2]])).long()
    if layout == "right padded":
        inputs["attention_mask"] = (torch.arange(length) < torch.tensor([[length], [length - 3], [5]])).long()
        inputs["labels"] = inputs["labels"].masked_fill(inputs["attention_mask"] == 0, -100)
    return {name: value.to(device) for name, value in inputs.items()}


def settings(stage=3, accumulation=1, clip=0.0, precision=None, **ours):
    return config(stage, accumulation, clip, precision) | {"truezero": ours}


def own_loss(model, inputs):
    return model(**inputs).loss


def equals_one_process(build, config, layout="plain", loss=own_loss, prepare=None, steps=2, length=24, tolerance=2e-5):
    """On a rank. The ranks of a sequence-parallel group take the same batch."""
    size, accumulation = config["truezero"].get("sequence_parallel", 1), config["gradient_accumulation_steps"]
    model, plain = seeded(build), seeded(build)
    engine = start(model, config)
    plain.to(engine.device)
    if prepare:
        prepare(engine)

    def loss_of(model, rank, step):
        return loss(model, text(rank // size, step, layout, length, engine.device))

    micro_steps = range(steps * accumulation)
    got = train(engine, micro_steps, loss_of)
    want = train_plain(plain, sgd(plain), micro_steps, loss_of, accumulation, config["gradient_clipping"])
    close(got, want, tolerance)
    same_weights(model, plain, tolerance)
    return engine


def lengths_seen(module):
    """A list that gets the length of each input of `module`."""
    seen = []
    module.register_forward_pre_hook(truezero.tokenwise(lambda module, args: seen.append(args[0].shape[1])))
    return seen
