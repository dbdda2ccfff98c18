"""How evenly the routers use the experts, for the monitor."""

import numpy as np
import torch

from truezero.core.extension import Extension
from truezero.core.runtime import runtime
from truezero.transforms.experts.layer import Layer


class ExpertLoad(Extension):
    """Counts each expert's tokens in training. The routes have them on the host anyway."""

    def __init__(self, layers: list[Layer], owners: int) -> None:
        self._tokens, self._owners = [np.zeros(layer.count, np.int64) for layer in layers], owners

    def add(self, layer: Layer, tokens: np.ndarray) -> None:
        self._tokens[layer.number] += tokens

    def metrics(self) -> dict[str, float]:
        """Over all ranks, since the last report. A load is a multiple of the mean, in the layer where it is largest."""
        total = torch.from_numpy(np.concatenate(self._tokens))
        runtime.world.control.all_reduce(total)()
        layers = [each.double() for each in total.split([len(each) for each in self._tokens]) if each.any()]
        for tokens in self._tokens:
            tokens.fill(0)
        if not layers:
            return {}
        by_owner = [each.view(self._owners, -1).sum(1) for each in layers]
        return {
            "busiest_expert_load": max(float(each.max() / each.mean()) for each in layers),
            "busiest_rank_load": max(float(each.max() / each.mean()) for each in by_owner),
            "idle_expert_share": float((torch.cat(layers) == 0).double().mean()),
        }
