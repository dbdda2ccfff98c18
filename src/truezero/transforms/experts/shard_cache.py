"""The experts of one flat that this rank computes with, gathered from the ranks that own the same expert shard."""

import torch
from torch import Tensor

from truezero.core.all_gather import PlainAllGather
from truezero.core.flat_param import FlatParam, ParamInfo
from truezero.core.runtime import runtime
from truezero.distributed.transfer import Transfer
from truezero.plan.layout import ExpertLayout


class ExpertShardCache:
    """A cache of the master, like the flat's own buffer. All ranks call its methods in step."""

    def __init__(self, flat: FlatParam) -> None:
        assert isinstance(flat.layout, ExpertLayout)
        self._flat, self._layout, self._expert_shards = flat, flat.layout.expert_shard, flat.placement.expert_shards
        same_experts = flat.mesh.outer_group(flat.placement.shard_axes, self._expert_shards)
        self._all_gather = PlainAllGather(same_experts, flat.context.storage)
        self._data: Tensor | None = None
        self._transfer: Transfer | None = None
        self._version = -1
        flat.add_cache(self.drop)

    def prefetch(self) -> None:
        flat = self._flat
        if self._data is not None and self._version == flat.master.version:
            return
        self.drop()
        self._version = flat.master.version
        if self._all_gather.group.handle is None and flat.master.is_on_device and flat.master.dtype == flat.dtype:
            self._data = flat.master.for_all_gather(flat.dtype)
            return
        self._data = torch.empty(self._layout.numel, dtype=flat.dtype, device=flat.device)
        self._transfer = Transfer(self._all_gather.steps(flat.master, self._data))
        runtime.executor.finish_later(self._transfer)

    def values(self, info: ParamInfo) -> Tensor:
        self.prefetch()
        if self._transfer:
            self._transfer.finish()
        assert self._data is not None
        return self._data[self._layout.span(info.index)].view(info.shape[0] // self._expert_shards, *info.shape[1:])

    def drop(self) -> None:
        self._data = self._transfer = None
