"""Sets sequence parallelism up for an engine, or says why its model cannot have it."""

import contextlib

import torch

from truezero import log
from truezero.errors import ConfigError, TruezeroError
from truezero.execution.runtime import runtime
from truezero.parallel import survey
from truezero.parallel.anatomy import Anatomy
from truezero.parallel.randomness import RandomState
from truezero.parallel.script_hooks import script_hooks_off
from truezero.parallel.sequence.attention import intercepting_attention
from truezero.parallel.sequence.model import SequenceSplit, SlicedBatches, WholeBatches
from truezero.parallel.sequence.planning import SplitPlan, plan_split
from truezero.sharding.model import ShardedModel

_DOING = "setting sequence parallelism up"


def split_sequences(model: ShardedModel, anatomy: Anatomy, cleanup: contextlib.ExitStack) -> SequenceSplit:
    """All ranks call this."""
    runtime.all_gather_object(_DOING)
    group = model.mesh.sequence_group
    group.connect_pairs(model.world.device)
    runtime.sequence_groups[ranks := tuple(group.ranks)] = group
    cleanup.enter_context(intercepting_attention())
    plan = _plan(model, anatomy)
    _report(anatomy, plan)
    if model.mesh.sequence.share_the_loss:
        return SlicedBatches(anatomy, ranks, plan, cleanup)
    _share_random_state(ranks, model.world.device)
    return WholeBatches(anatomy, ranks, plan, cleanup)


def _plan(model: ShardedModel, anatomy: Anatomy) -> SplitPlan:
    """Rank 0's, since rounding could make the ranks' trials differ."""
    found: SplitPlan | str
    try:
        with survey.trial_runs(anatomy.model, model.settings.autocast_dtype), script_hooks_off(anatomy.model):
            found = plan_split(anatomy)
    except TruezeroError:
        raise
    except Exception as error:  # Whatever the model's own code raises.
        found = f"{type(error).__name__}: {error}"
    found = runtime.all_gather_object(_DOING, found)[0]
    if isinstance(found, str):
        raise ConfigError(
            f"sequence_parallel cannot split {type(anatomy.model).__name__}, whose {type(anatomy.decoder).__name__} "
            f"fails on a trial batch of token ids with a further keyword ({found}). Turn sequence parallelism off."
        )
    return found


def _report(anatomy: Anatomy, plan: SplitPlan) -> None:
    pairs = list(zip(anatomy.blocks, plan.blocks, strict=True))
    whole = [type(block).__name__ for block, each in pairs if not each.is_split]
    if len(whole) == len(pairs):
        raise ConfigError(
            f"sequence_parallel cannot split {type(anatomy.model).__name__}: {whole[0]} mixes tokens outside "
            "transformers' attention interface, or does not pass keywords on to the layer that does. Turn sequence "
            "parallelism off. chunked_loss, tiled_mlp and offload_activations do not need it."
        )
    mixers = [type(block.get_submodule(name)).__name__ for block, each in pairs for name in each.gathered_layers]
    if names := list(dict.fromkeys(whole + mixers)):
        log.warn(
            f"{' and '.join(names)} cannot work on a slice of the sequence. Each rank computes these "
            f"{len(whole + mixers)} modules on the gathered sequence, which is exact, but saves nothing there."
        )


def _share_random_state(ranks: tuple[int, ...], device: torch.device) -> None:
    """A group stands for one process, so its ranks must sample the same tokens and add the same noise."""
    mine = RandomState(device)
    first = runtime.all_gather_object(_DOING, mine.as_bytes() if runtime.world.rank == ranks[0] else None)[ranks[0]]
    mine.from_bytes(first).restore()
