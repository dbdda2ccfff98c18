"""The stages and offload settings worth comparing, and the fastest of them that fits."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from truezero.config import Settings, load_settings
from truezero.config.memory import USABLE_SHARE
from truezero.estimator.activations import Trace
from truezero.estimator.estimate import Estimate, estimate

_CPU, _NVME = {"device": "cpu"}, {"device": "nvme", "nvme_path": "/local/nvme"}
_NO_REUSE = {"stage3_max_reuse_distance": 0}
_BLOCKS: dict[str, dict[str, Any]] = {
    **{f"stage {stage}": {"stage": stage} for stage in range(4)},
    "stage 3, no reuse": {"stage": 3, **_NO_REUSE},
    "stage 2, optimizer on cpu": {"stage": 2, "offload_optimizer": _CPU},
    "stage 3, optimizer on cpu": {"stage": 3, "offload_optimizer": _CPU},
    "stage 3, all on cpu": {"stage": 3, "offload_optimizer": _CPU, "offload_param": _CPU, **_NO_REUSE},
    "stage 3, all on nvme": {"stage": 3, "offload_optimizer": _NVME, "offload_param": _NVME, **_NO_REUSE},
}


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


def choices(model: nn.Module, config: Mapping[str, Any], ranks: int, traces: Mapping[bool, Trace]) -> Iterator[Choice]:
    """Estimate `config` with its own ZeRO block and each preset. `traces` is keyed by whether checkpointing is on."""
    own = {"your config": config["zero_optimization"]} if config.get("zero_optimization") else {}
    for name, block in (own | _BLOCKS).items():
        settings = load_settings({**config, "zero_optimization": block})
        for checkpointing, trace in traces.items():
            yield Choice(name, block, settings, checkpointing, estimate(model, settings, ranks, trace))


def fastest_that_fits(candidates: Iterable[Choice], memory: int) -> Choice | None:
    return min((choice for choice in candidates if choice.fits(memory)), key=lambda c: c.slowness, default=None)
