"""Applies the transforms of a language model that the config asks for, and takes them off when the engine closes."""

import contextlib

from torch import nn

from truezero.config import Settings
from truezero.errors import ConfigError
from truezero.sharding.model import ShardedModel
from truezero.transforms.balance.balancer import Balancer
from truezero.transforms.base.model_parts import find_parts
from truezero.transforms.base.proof import proof_of
from truezero.transforms.chunks_and_tiles import ChunksAndTiles
from truezero.transforms.layout.decoder import LayoutDecoder, LayoutSource
from truezero.transforms.layout.plan import plan_layout
from truezero.transforms.sequence.groups import groups
from truezero.transforms.sequence.losses import SlicedLosses
from truezero.transforms.sequence.setup import split_sequences
from truezero.transforms.tokens.setup import compact_tokens, keys_in_use, leave_out, padded_pair


def check_applicable(module: nn.Module, settings: Settings, *, trains: bool) -> None:
    """Refuse settings that `module` cannot have.

    Frameworks give a reward model the config of the model that trains, so a model that does not train may lack a
    decoder or a head.
    """
    options = settings.truezero
    needing = [key for key in ("chunked_loss", "tiled_mlp") if getattr(options, key)]
    needing += ["sequence_parallel"] * _splits(settings)
    if not (needing or keys_in_use(settings)):
        return
    parts = find_parts(module)
    if parts is None:
        reason = f"{type(module).__name__} is not a decoder-only transformers model and does not contain one"
        leave_out(settings, reason, trains=trains)
    elif _has_activated_lora(module):
        leave_out(settings, "aLoRA's layers count positions from the end of whatever they are given", trains=trains)
    elif settings.sequence_parallel_size > 1:
        leave_out(settings, "the script slices its own sequences", trains=trains, keys=["balance_tokens"])
    if not needing:
        return
    if trains and parts is None:
        raise ConfigError(
            f"{needing[0]} needs a decoder-only transformers model, and {type(module).__name__} is not one and does "
            "not contain one. Remove the setting. A model of your own can use the tiling functions and "
            "DistributedAttention."
        )
    if _has_activated_lora(module):
        raise ConfigError(
            f"{needing[0]} cannot be used with aLoRA (alora_invocation_tokens), whose layers count positions from the "
            "end of whatever they are given. Remove the setting, or use plain LoRA."
        )
    if trains and options.chunked_loss and parts and parts.head is None:
        raise ConfigError(f"chunked_loss is set, but {type(parts.model).__name__} has no language head. Remove it.")


def apply_long_sequences(model: ShardedModel, *, adjustable: bool) -> ChunksAndTiles | None:
    """Install chunks and tiles, then the token layouts (compact tokens, then slices), then `balance_tokens`.

    All ranks call this. `adjustable` prepares chunks and tiles for a memory budget, which turns them on later through
    the result. The result is None if there is nothing to install, or the model cannot have them.
    """
    options, splits = model.settings.truezero, _splits(model.settings)
    if model.settings.sequence_parallel_size > 1:
        model.on_close((patches := contextlib.ExitStack()).close)
        SlicedLosses(model, patches)
    keys = keys_in_use(model.settings)
    if not (keys or splits or adjustable or options.chunked_loss or options.tiled_mlp or options.offload_activations):
        return None
    parts, cleanup = find_parts(model.module), contextlib.ExitStack()
    model.on_close(cleanup.close)
    if parts is None or _has_activated_lora(model.module):
        return None
    tiles = ChunksAndTiles(model, parts, cleanup)
    if not (keys or splits):
        return tiles
    plan = plan_layout(parts, model.settings.autocast_dtype, cleanup)
    sources: list[LayoutSource] = []
    if compact := compact_tokens(model, parts, plan, cleanup):
        sources.append(compact)
    if splits:
        sources.append(split := split_sequences(model, parts, plan, cleanup))
        tiles.unsplit = split.suspended
    if sources:
        proof_of(model).add(layouts := LayoutDecoder(parts, plan, sources, cleanup, padded_pair if compact else None))
    if compact and not splits:
        layouts.growth = 4  # The widths of padded batches double by chance, and a proof costs more than a step.
    has_peers = model.mesh.data_parallel_size > 1 and not model.mesh.sequence.share_the_loss
    if compact and options.balance_tokens and has_peers:
        model.extend(Balancer(model, parts, compact, layouts, cleanup))
    return tiles


def _has_activated_lora(module: nn.Module) -> bool:
    configs = (vars(inner).get("peft_config", {}) for inner in module.modules())
    return any(getattr(each, "alora_invocation_tokens", None) for by_name in configs for each in by_name.values())


def _splits(settings: Settings) -> bool:
    """Whether the engine splits sequences. A script that slices without registering Ulysses has its own attention."""
    is_ulysses = settings.sequence_parallel_size > 1 and groups.ulysses_attention is not None
    return is_ulysses or settings.truezero.sequence_parallel > 1
