"""Sets sequence parallelism up for an engine, or says why its model cannot have it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from truezero import log, torch_private
from truezero.core.runtime import info_of, runtime
from truezero.errors import ConfigError, UsageError
from truezero.semantics.patching import patched
from truezero.sharding.model import ShardedModel
from truezero.transforms.base.model_parts import ModelParts
from truezero.transforms.layout.plan import LayoutPlan
from truezero.transforms.sequence import fused_heads
from truezero.transforms.sequence.groups import groups
from truezero.transforms.sequence.model import SequenceSplit, SlicedBatches, WholeBatches
from truezero.transforms.sequence.random_draws import adopt_first_state
from truezero.transforms.sequence.slices import Slices


def split_sequences(
    model: ShardedModel, parts: ModelParts, plan: LayoutPlan, cleanup: contextlib.ExitStack
) -> SequenceSplit:
    """All ranks call this."""
    runtime.all_gather_object("setting sequence parallelism up")
    group = model.mesh.sequence_group
    group.connect_pairs(model.world.device)
    groups.by_ranks[ranks := tuple(group.ranks)] = group
    _report(parts, plan)
    if model.mesh.sequence.share_the_loss:
        return SlicedBatches(parts, ranks, cleanup)
    adopt_first_state(Slices.even(ranks, 1, len(ranks)))
    for place in torch_private.BACKWARD_ENTRIES:
        cleanup.enter_context(patched(*place, functools.partial(_refusing_partial_gradients, getattr(*place))))
    if model.step_state.is_first_step:  # Only the student has steps, and not its teachers.
        cleanup.enter_context(fused_heads.sharing_tokens(fused_heads.AFTER_FORWARD, ranks, parts.head))
    return WholeBatches(parts, ranks, cleanup)


def _report(parts: ModelParts, plan: LayoutPlan) -> None:
    if plan.failure:
        raise ConfigError(
            f"sequence_parallel cannot split {type(parts.model).__name__}, whose {type(parts.decoder).__name__} "
            f"fails on a trial batch of token ids with a further keyword ({plan.failure}). "
            "Turn sequence parallelism off."
        )
    pairs = list(zip(parts.blocks, plan.blocks, strict=True))
    whole = [type(block).__name__ for block, each in pairs if not each.is_local]
    if len(whole) == len(pairs):
        raise ConfigError(
            f"sequence_parallel cannot split {type(parts.model).__name__}: {whole[0]} mixes tokens outside "
            "transformers' attention interface, or does not pass keywords on to the layer that does. Turn sequence "
            "parallelism off. chunked_loss, tiled_mlp and offload_activations do not need it."
        )
    mixers = [type(block.get_submodule(name)).__name__ for block, each in pairs for name in each.whole_layers]
    if names := list(dict.fromkeys(whole + mixers)):
        log.warn(
            f"{' and '.join(names)} cannot work on a slice of the sequence. Each rank computes these "
            f"{len(whole + mixers)} modules on the whole sequence, so sequence_parallel saves nothing there."
        )


def _refusing_partial_gradients(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    targets = () if runtime.calls.in_pass() else torch_private.targets_of_grad(args, kwargs)
    for info in filter(None, map(info_of, targets)):
        if (sequence := info.flat.mesh.sequence).size > 1 and not sequence.share_the_loss:
            raise UsageError(
                f"With sequence_parallel, torch.autograd.grad would give only this rank's slice of the gradient of "
                f"{info.name}. Call backward(), and read the parameter's .grad."
            )
    return run(*args, **kwargs)
