"""Tiny mixtures of experts, and configs that spread them."""

import contextlib
from unittest import mock

import torch
from transformers import Qwen3MoeForCausalLM  # noqa: F401  Loaded before ranks are forked.

from support.language import language_model, text
from support.training import config
from truezero.transforms.base.transform import is_proving
from truezero.transforms.experts import call

SIZES = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}


def mixture(family="qwen3_moe", **changes):
    return language_model(family, **SIZES | ({"num_experts": 8} if family == "qwen3_moe" else {}) | changes)


def spread(size, stage=3, accumulation=1, clip=0.0, precision=None, ours=None, **zero):
    blocks = {"expert_parallel": {"enabled": True, "autoep_size": size}, "truezero": ours or {}}
    return config(stage, accumulation, clip, precision, **zero) | blocks


def next_token(model, rank, step):
    """Each rank's batch has another length."""
    return model(**text(rank, step, length=16 + 3 * rank, device=next(model.parameters()).device)).loss


def experts_of(model, layer=0):
    return model.get_decoder().layers[layer].mlp.experts


@contextlib.contextmanager
def reasons_for_gathering():
    """A list that gets the reason of each call whose tokens could not travel."""
    reasons, allows = [], call.ExpertParallel.allows

    def noting(transform, module):
        if not (is_allowed := allows(transform, module)) and not is_proving():
            reasons.append("a hook runs inside" if transform.switch(module).is_on else "the proof has failed")
        return is_allowed

    with (
        mock.patch.object(call, "_warn_of_gathering", lambda reason: is_proving() or reasons.append(reason)),
        mock.patch.object(call.ExpertParallel, "allows", noting),
    ):
        yield reasons


@contextlib.contextmanager
def tokens_travelling():
    with reasons_for_gathering() as reasons:
        yield
    assert not reasons


def choosing(model, *experts):
    """Makes every token choose these experts. The routing weights stay the router's."""

    def replace(module, args, output):
        return *output[:2], torch.tensor(experts, device=output[2].device).expand_as(output[2])

    for layer in model.get_decoder().layers:
        layer.mlp.gate.register_forward_hook(replace)
    return model
