"""Turns a reading of a step into its largest overheads, each with the setting to try."""

from truezero.features.monitor.step_meter import Reading
from truezero.sharding.model import ShardedModel

_SHOWN = 3
_BUDGET = 'Add "truezero": {"memory_budget": "90%"}'


def largest_overheads(reading: Reading, model: ShardedModel) -> list[str]:
    own, parts, work = model.settings.truezero, reading.parts, reading.work
    overheads = [
        (parts["data"], "loading data, and the script's own code", "If the loader is slow, add workers"),
        (parts["communication"], "communication that no computation hides", _for_communication(model)),
        (parts["update"], "the update", _for_update(model)),
        (parts["waiting"], "waiting for other ranks", _for_waiting(reading, model)),
    ]
    if work.slots and not own.remove_padding:
        overheads.append((parts["compute"] * (1 - work.tokens / work.slots), "computing padding", "Run with --fast"))
    if model.recomputes and not own.memory_budget:
        overheads.append((min(reading.calls.get("forward", 0), parts["compute"] / 3), "recomputation", _BUDGET))
    return [
        f"  {seconds / sum(parts.values()):4.0%}  {seconds * 1e3:.0f} ms  {what}. {advice}."
        for seconds, what, advice in sorted(overheads, reverse=True)[:_SHOWN]
        if seconds > 0
    ]


def _for_communication(model: ShardedModel) -> str:
    settings, world = model.settings, model.world
    if not settings.truezero.memory_budget and settings.zero.stage >= 2:
        return f"{_BUDGET}, which spends idle memory on sending less"
    if model.is_stage3 and world.node_size < world.size and settings.zero.hpz_partition_size <= 1:
        return f"Set zero_hpz_partition_size to {world.node_size}, which keeps more gathers inside a node"
    return "Use a larger micro-batch"


def _for_update(model: ShardedModel) -> str:
    if model.settings.zero.offload_optimizer.device != "none":
        return "Accumulate more micro-batches, or remove offload_optimizer if the state fits"
    return "Accumulate more micro-batches, and use a fused optimizer if you do not yet"


def _for_waiting(reading: Reading, model: ShardedModel) -> str:
    if (slowest := reading.slowest) is None:
        return "No rank stands out. Use a larger micro-batch"
    rank = f"Rank {slowest.rank} on {model.world.hosts[slowest.rank]}"
    if slowest.part == "data":
        return f"{rank} is late with its data: look at its loader, and at what the script does only there"
    if slowest.part == "compute" and reading.work.slots and not model.settings.truezero.balance_tokens:
        return f"{rank} computes longer. If its rows are longer, run with --fast"
    return f"{rank} is slower in its {slowest.part}: look at its device, and at what else runs there"
