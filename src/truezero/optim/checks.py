"""What must be alike on all ranks before an update. Each check is given every rank's report, and raises on all."""

from collections.abc import Mapping, Sequence

from truezero.errors import UsageError
from truezero.execution.grad_edits import EditSummary
from truezero.execution.runtime import runtime
from truezero.optim.updates import Members

# Of the size of a gradient. Cards of different kinds may round the same edit differently.
_ROUNDING = 1e-5


def digest(members: Members) -> int:
    return hash(tuple((info.order, group) for info, group in members.items()))


def same_members(members: Members, digests: Sequence[int]) -> None:
    if other := next((rank for rank, found in enumerate(digests) if found != digests[0]), None):
        everyone = runtime.all_gather_object(
            "comparing the optimizers", {info.name: at for info, at in members.items()}
        )
        name = min(everyone[0].items() ^ everyone[other].items())[0]
        first, second = (f"group {everyone[r][name]}" if name in everyone[r] else "no group" for r in (0, other))
        raise UsageError(
            f"The optimizer has {name} in {first} on rank 0, and in {second} on rank {other}. "
            "Give it the same groups of parameters, in the same order of groups, on every rank."
        )


def same_edits(everyone: Sequence[Mapping[str, EditSummary]]) -> None:
    for name in dict.fromkeys(name for edits in everyone for name in edits):
        first, *others = (edits.get(name, EditSummary(0, 0.0, 0.0)) for edits in everyone)
        if any(other.weight != first.weight for other in others):
            raise UsageError(
                f"The gradients in {name} were cleared or changed on some ranks only, after they had been summed. "
                "Call zero_grad() on all ranks or on none, and clip with gradient_clipping in the config."
            )
        gaps = (max(abs(other.total - first.total), abs(other.size - first.size)) for other in others)
        if any(gap > _ROUNDING * first.size for gap in gaps):
            raise UsageError(
                f"The gradients in {name} were changed in place to other values on each rank. Make the same change "
                "on all ranks, or assign this rank's own, as in `p.grad = p.grad + mine`, which takes their mean."
            )


def no_misfit(misfits: Sequence[str | None]) -> None:
    if misfit := next(filter(None, misfits), None):
        raise UsageError(
            f"The optimizer's {misfit} fits neither the parameter nor a rank's piece of it. Set it to a tensor of the "
            "parameter's shape. To resume, use the engine's save_checkpoint and load_checkpoint."
        )
