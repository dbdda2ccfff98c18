"""`ds_tensor`: a parameter cut as DeepSpeed cuts it, into equal partitions with padding at the end."""

from dataclasses import dataclass

import torch
from torch import Tensor

from truezero.compat.deepspeed.offload_states import drop_gathered
from truezero.core.flat_param import ParamInfo
from truezero.core.reads import Read
from truezero.core.runtime import runtime
from truezero.distributed.coordinator import Phase, RequestKind
from truezero.semantics.proxy import Source, fetch_whole
from truezero.semantics.writes import writes_of
from truezero.torch_private import unobserved


def partition_numel(info: ParamInfo) -> int:
    return -(-info.shape.numel() // info.flat.shard_group.size)


@dataclass(frozen=True)
class PartitionSource(Source):
    """Scripts compute offsets from DeepSpeed's cut, which is not that of a flat. So reads and writes communicate."""

    info: ParamInfo
    is_written_together = True

    @property
    def name(self) -> str:
        return f"the ds_tensor of {self.info.name}"

    def metadata(self) -> tuple[torch.Size, torch.dtype, torch.device]:
        device = torch.device("cpu") if self.info.is_parked else self.info.flat.device
        return torch.Size([partition_numel(self.info)]), self.info.flat.dtype, device

    def move(self, device: torch.device) -> None:
        """Move the flat's master to the host once all its parameters are parked, and back when any one returns."""
        flat = self.info.flat
        self.info.is_parked = device.type != flat.device.type
        with unobserved():
            if not self.info.is_parked:
                flat.master.move(flat.master.tier)
            elif all(info.is_parked or info.param is None for info in flat.infos):
                drop_gathered(flat)
                if flat.master.is_on_device:
                    flat.master.move(flat.context.storage.staging)

    def read(self) -> Tensor:
        flat, size = self.info.flat, partition_numel(self.info)
        with runtime.executor.guard.held(f"reading {self.name}"):
            if flat.writes.find():
                with runtime.calls.scope(Phase.AFTER_USE, f"reading {self.name}"):
                    runtime.executor.request(RequestKind.COMMIT_WRITES, flat)
            whole = fetch_whole(self.info, Read(self.info.index, "master"), self.name).view(-1)
        own = whole[flat.shard_group.index * size :][:size]
        return torch.cat([own, own.new_zeros(size - len(own))])

    def write(self, values: Tensor) -> None:
        """Write each rank's partition into the weight. All ranks call this."""
        info, group, replicas = self.info, self.info.flat.shard_group, self.info.flat.replica_group
        with runtime.executor.guard.held(f"writing to {self.name}"), unobserved():
            runtime.executor.synchronize([info.flat], f"writing to {self.name}")
            whole = values.to(info.flat.device).repeat(group.size)
            group.all_gather(whole)()
            replicas.broadcast(whole, replicas.ranks[0])()
            writes_of(info.flat).write_master(info, whole[info.piece.in_tensor])
