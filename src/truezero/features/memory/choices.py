"""The stages and offload settings worth comparing, and the fastest of them that fits."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from truezero.config import Settings, load_settings
from truezero.config.memory import USABLE_SHARE
from truezero.features.memory.estimate import Estimate, estimate
from truezero.features.memory.experts import possible_sizes
from truezero.features.memory.tracing import Trace

_CPU, _NVME = {"device": "cpu"}, {"device": "nvme", "nvme_path": "/local/nvme"}
_NO_REUSE = {"stage3_max_reuse_distance": 0}
ZERO_BLOCKS: dict[str, dict[str, Any]] = {
    **{f"stage {stage}": {"stage": stage} for stage in range(4)},
    "stage 3, no reuse": {"stage": 3, **_NO_REUSE},
    "stage 2, optimizer on cpu": {"stage": 2, "offload_optimizer": _CPU},
    "stage 3, optimizer on cpu": {"stage": 3, "offload_optimizer": _CPU},
    "stage 3, all on cpu": {"stage": 3, "offload_optimizer": _CPU, "offload_param": _CPU, **_NO_REUSE},
    "stage 3, all on nvme": {"stage": 3, "offload_optimizer": _NVME, "offload_param": _NVME, **_NO_REUSE},
}
# Below stage 3, `from_pretrained` would build all experts on every rank.
_FOR_EXPERTS = [name for name, block in ZERO_BLOCKS.items() if block["stage"] == 3]


class ExpertVariant(NamedTuple):
    """The `autoep_size` worth comparing, and the activations under expert parallelism."""

    size: int
    traces: dict[bool, Trace]


@dataclass(frozen=True)
class Choice:
    name: str
    # The `zero_optimization` block.
    block: Mapping[str, Any]
    settings: Settings
    checkpointing: bool
    estimate: Estimate

    def fits(self, memory: int) -> bool:
        return self.estimate.peak <= USABLE_SHARE * memory

    @property
    def slowness(self) -> tuple[int, ...]:
        """A sort key, not a time. It compares the costliest first: disk use, host use, recomputation, traffic."""
        found = self.estimate
        return found.disk, found.host, self.checkpointing, found.sent, self.settings.zero.stage == 3, found.peak


def choices(
    model: nn.Module,
    config: Mapping[str, Any],
    ranks: int,
    traces: Mapping[bool, Trace],
    tokens: int = 0,
    variant: ExpertVariant | None = None,
    reference: nn.Module | None = None,
) -> Iterator[Choice]:
    """Estimate `config` with its own ZeRO block and each preset. `traces` is keyed by whether checkpointing is on."""
    rows = {"your config": {}} if config.get("zero_optimization") else dict[str, dict[str, Any]]()
    rows |= {name: _changes(block, 1) for name, block in ZERO_BLOCKS.items()}
    if variant:
        rows |= {
            f"{name}, experts over {variant.size}": _changes(ZERO_BLOCKS[name], variant.size) for name in _FOR_EXPERTS
        }
    for name, changes in rows.items():
        settings = load_settings(changed := {**config, **changes})
        for checkpointing, trace in (variant.traces if variant and settings.expert_ranks > 1 else traces).items():
            found = estimate(model, settings, ranks, trace, tokens, reference)
            yield Choice(name, changed["zero_optimization"], settings, checkpointing, found)


def traffic_by_expert_ranks(model: nn.Module, config: Mapping[str, Any], ranks: int, tokens: int) -> dict[int, int]:
    """The bytes that a rank sends in a step at stage 3, for each `autoep_size`. Empty if there is nothing to choose."""
    sizes = possible_sizes(model, ranks)
    variants = {size: load_settings({**config, **_changes({"stage": 3}, size)}) for size in sizes and [1, *sizes]}
    return {size: estimate(model, settings, ranks, Trace(), tokens).sent for size, settings in variants.items()}


def _changes(block: dict[str, Any], expert_ranks: int) -> dict[str, Any]:
    return {"zero_optimization": block, "expert_parallel": {"enabled": True, "autoep_size": expert_ranks}}


def fastest_that_fits(candidates: Iterable[Choice], memory: int) -> Choice | None:
    return min((choice for choice in candidates if choice.fits(memory)), key=lambda c: c.slowness, default=None)
