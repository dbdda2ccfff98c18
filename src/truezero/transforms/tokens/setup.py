"""Sets compact tokens up for an engine, or says why its model cannot have them."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truezero import log
from truezero.config import Settings
from truezero.errors import ConfigError
from truezero.sharding.model import ShardedModel
from truezero.transforms.base.forward_call import tokens_of
from truezero.transforms.base.model_parts import ModelParts
from truezero.transforms.base.proof_batch import ProofBatch
from truezero.transforms.layout.plan import LayoutPlan
from truezero.transforms.tokens.guard import PaddingGuard
from truezero.transforms.tokens.source import KEYS, CompactTokens

# A row of the proof is not cut below this length to make room for the second.
_SHORTEST_CUT = 128


def keys_in_use(settings: Settings) -> list[str]:
    return [key for key in KEYS if getattr(settings.truezero, key)]


def leave_out(settings: Settings, reason: str, *, trains: bool, keys: Sequence[str] = KEYS) -> None:
    """Refuse those of `keys` that the config names. Each that only `fast` has set gets a line."""
    keys = [key for key in keys_in_use(settings) if key in keys]
    for key in keys if trains else ():
        if not settings.truezero.is_implied(key):
            raise ConfigError(f"{key} cannot be used, since {reason}. Remove the setting.")
    for key in keys:
        log.inform(f"{key} is left out, since {reason}.")


def compact_tokens(
    model: ShardedModel, parts: ModelParts, plan: LayoutPlan, cleanup: contextlib.ExitStack
) -> CompactTokens | None:
    """All ranks call this."""
    if not (keys := keys_in_use(model.settings)):
        return None
    pairs = list(zip(parts.blocks, plan.blocks, strict=True))
    whole = [type(block).__name__ for block, each in pairs if not each.is_local]
    if len(whole) == len(pairs):
        reason = f"fails on a trial batch ({plan.failure})" if plan.failure else "mixes tokens in a way of its own"
        for key in keys:
            log.warn(f"{key} is left out, since {whole[0]} {reason}. It computes the padded batch.")
        return None
    mixers = [type(block.get_submodule(name)).__name__ for block, each in pairs for name in each.whole_layers]
    if names := list(dict.fromkeys(whole + mixers)):
        log.inform(f"{' and '.join(names)} must compute the padded batch, so {keys[0]} saves nothing there.")
    options = model.settings.truezero
    if guard := PaddingGuard(model) if options.remove_padding else None:
        model.extend(guard)
    model.extend(source := CompactTokens(model.module, parts, plan, options, guard, cleanup))
    return source


def source_of(model: ShardedModel) -> CompactTokens | None:
    return next((each for each in model.extensions if isinstance(each, CompactTokens)), None)


def padded_pair(batch: ProofBatch) -> ProofBatch:
    """The proof's batch: two rows of real tokens, with a common prefix and with padding on both sides.

    The first real batch may have none of these, and a later one all.
    """
    recut, tokens = batch.recut, tokens_of(batch.kwargs)
    assert recut is not None and tokens is not None
    length = min(tokens.shape[1], max(batch.tokens // 2, _SHORTEST_CUT))
    pair: dict[str, Any] = {}
    for name, value in recut(length).kwargs.items():
        if isinstance(value, bool | float | str):
            pair[name] = value
        elif not isinstance(value, Tensor) or name in ("visual_pos_masks", "seq_idx") or name.startswith("cu_seq"):
            continue
        elif name == "position_ids":
            pair[name] = value.expand(*value.shape[:-2], 2, length)
        elif name in ("input_ids", "inputs_embeds"):
            prompt, answer = value.tensor_split([length // 2], 1)
            pair[name] = torch.cat([value, torch.cat([prompt, answer.flip(1)], 1)])
        elif value.shape[:2] == (1, length):
            pair[name] = torch.cat([value, value])
        elif value.shape == (length,):
            pair[name] = value
    pair["attention_mask"] = mask = torch.ones(2, length, dtype=torch.long, device=tokens.device)
    mask[:, : length // 8] = 0
    mask[1, length - length // 4 :] = 0
    is_cut = batch.has_cut_rows or length < tokens.shape[1]
    return ProofBatch((), pair, lambda other: padded_pair(recut(other)), batch.tokens, is_cut)
