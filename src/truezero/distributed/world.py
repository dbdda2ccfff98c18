"""The set of processes: this one's rank and device, and the connections that all engines in it share."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from truezero import torch_private
from truezero.distributed import loopback, stalls
from truezero.distributed.channel import Channel
from truezero.distributed.coordinator import Coordinator
from truezero.distributed.group import DIRECT_RANKS, GlooGroup, Group
from truezero.distributed.interfaces import choose_interface, gloo_options
from truezero.distributed.startup import current_device
from truezero.distributed.streams import HomeStream
from truezero.distributed.watchdog import Watchdog
from truezero.errors import RankError

# Each purpose has communicators of its own, so that gathers and reductions do not queue behind each other.
Purpose = Literal["control", "gather", "reduce", "sequence", "experts"]


class World:
    """Knows nothing of how a model is sharded. Ask a `Mesh` for groups and for the data-parallel size."""

    # The device tests set this, so that a single GPU goes through NCCL too.
    opens_groups_of_one = False

    def __init__(self, timeout: timedelta) -> None:
        """All ranks call this, once torch's default process group runs."""
        self.default_group = dist.group.WORLD
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.device = current_device()
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device.index)
        self.watchdog = Watchdog(self.rank, self.size)
        self._handles: dict[tuple[Purpose, tuple[tuple[int, ...], ...]], Any] = {}
        self.set_timeout(timeout)
        self.is_opening_groups = False
        self.interface: str | None = None
        if dist.get_backend() != "fake":
            self.interface = self.watchdog.ask_store(lambda store: choose_interface(store, self.rank, self.size))
        self.home_stream = HomeStream(self.device)
        try:
            self.control = self.group([range(self.size)], "control")
            self.coordinator = Coordinator(Channel(self.control))
            nodes = self.coordinator.all_gather_in_step((stalls.own_address(), os.environ.get("LOCAL_WORLD_SIZE")))
        except RankError as error:
            raise RankError(
                f"Rank {self.rank} could not connect to the others over gloo, on the interface "
                f"{self.interface or 'that its host name resolves to'}. If all ranks are running, set "
                f"GLOO_SOCKET_IFNAME to an interface on which the hosts reach each other. {error.__cause__}"
            ) from error
        self.hosts = [address.host for address, _ in nodes]
        if self.size > 1 and dist.get_backend() != "fake":
            stalls.StallWatch(self.watchdog, [address for address, _ in nodes])
        if self.device.type == "cuda" and self.interface and self.interface == loopback.interface():
            loopback.confine_nccl()
        sizes = {(address.host, count) for address, count in nodes}
        per_node = {int(count or self.hosts.count(host)) for host, count in sizes}
        # Nodes of unequal size are treated as one, which is slower but right.
        self.node_size = per_node.pop() if len(per_node) == 1 else self.size

    def group(self, partition: Sequence[Sequence[int]], purpose: Purpose) -> Group:
        """This rank's group in `partition`, which divides all ranks. All ranks ask for groups in the same order."""
        ranks = next(ranks for ranks in partition if self.rank in ranks)
        if len(ranks) == 1 and (purpose == "control" or not self.opens_groups_of_one):
            return Group(None, ranks, self.rank, self.watchdog)
        key = purpose, tuple(map(tuple, partition))
        if is_new := key not in self._handles:
            self._handles[key] = self._new_handle(partition, purpose)
        group = self.wrap(self._handles[key], ranks, purpose)
        if is_new and purpose != "control":
            group.warm_up(self.device)
        return group

    def wrap(self, handle: Any, ranks: Sequence[int], purpose: Purpose = "sequence") -> Group:
        kind = GlooGroup if dist.get_backend(handle) == "gloo" else Group
        return kind(handle, ranks, self.rank, self.watchdog, purpose)

    def _new_handle(self, partition: Sequence[Sequence[int]], purpose: Purpose) -> Any:
        default, on_host = dist.get_backend(), purpose == "control" or self.device.type == "cpu"
        backend = "gloo" if default == "gloo" or (on_host and default != "fake") else None
        # In a large job's control channel a rank talks to few others, and sockets to all would run out.
        lazy = purpose == "control" and self.size > DIRECT_RANKS
        self.is_opening_groups = True
        try:
            with self.watchdog.communicating(), gloo_options(self.interface, lazy=lazy):
                handle, _ = dist.new_subgroups_by_enumeration(
                    [list(ranks) for ranks in partition], timeout=self.watchdog.timeout, backend=backend
                )
        finally:
            self.is_opening_groups = False
        return handle

    def owns(self, handle: Any) -> bool:
        """Whether a process group is one of truezero's, and not the script's."""
        return any(handle is own for own in self._handles.values())

    def set_timeout(self, timeout: timedelta) -> None:
        """Bound each wait for another rank."""
        if timeout != self.watchdog.timeout:
            self.watchdog.timeout = timeout
            for handle in self._handles.values():
                torch_private.set_group_timeout(handle, timeout)
