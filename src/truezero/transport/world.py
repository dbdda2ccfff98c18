"""This process's place among the ranks: its device, its process groups, and the agreement that all engines share."""

import contextlib
import os
import socket
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from truezero import torch_private
from truezero.config.blocks import DEFAULT_TIMEOUT_SECONDS
from truezero.errors import ConfigError, TruezeroError
from truezero.transport.agreement import Agreement
from truezero.transport.channel import Channel
from truezero.transport.group import Group
from truezero.transport.watch import Watch

# Set by the launcher when it starts more ranks than there are devices.
SHARED_DEVICES_VARIABLE = "TRUEZERO_SHARED_DEVICES"
# Where Open MPI and Slurm keep RANK, WORLD_SIZE and LOCAL_RANK.
_FOREIGN_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


def current_device() -> torch.device:
    """The device that this rank trains on. `DS_ACCELERATOR=cpu` keeps it off the accelerator."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps" or os.environ.get("DS_ACCELERATOR") == "cpu":
        return torch.device("cpu")
    if "LOCAL_RANK" not in os.environ:
        return torch.device(accelerator.type, torch.accelerator.current_device_index())
    return torch.device(accelerator.type, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Any = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Start torch's default process group, unless it runs already. With no launcher, this process is the only rank."""
    global _requested_timeout
    _requested_timeout = timeout or _requested_timeout
    if dist.is_initialized():
        return
    if auto_mpi_discovery and "RANK" not in os.environ:
        _adopt_foreign_launcher()
    device = current_device()
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    backend = dist_backend or dist.get_default_backend_for_device(device)
    if os.environ.get(SHARED_DEVICES_VARIABLE):
        backend = "gloo"  # NCCL refuses two ranks on one card.
    if init_method is None and world_size <= 1 and int(os.environ.get("WORLD_SIZE", "1")) == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
        return
    os.environ.setdefault("MASTER_PORT", str(distributed_port))
    dist.init_process_group(backend, init_method=init_method, rank=rank, world_size=world_size, timeout=timeout)


def _adopt_foreign_launcher() -> None:
    for names in _FOREIGN_LAUNCHERS:
        if all(name in os.environ for name in names) and int(os.environ[names[1]]) > 1:
            if "MASTER_ADDR" not in os.environ:
                raise ConfigError(f"{names[1]} says that there are several ranks. Set MASTER_ADDR to rank 0's host.")
            os.environ.update(zip(("RANK", "WORLD_SIZE", "LOCAL_RANK"), map(os.getenv, names), strict=True))  # type: ignore[arg-type]
            return


class World:
    def __init__(self) -> None:
        self.default_group = dist.group.WORLD
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.device = current_device()
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device.index)
        self.watch = Watch(self.rank, self.size)
        self._groups: dict[tuple[str, int, int], Group] = {}
        self.set_timeout(DEFAULT_TIMEOUT_SECONDS)
        self.agreement = Agreement(Channel(self.group("control", on_host=True)), self.watch)
        nodes = self.exchange("starting", (socket.gethostname(), os.environ.get("LOCAL_WORLD_SIZE")))
        hosts = [host for host, _ in nodes]
        per_node = {int(count or hosts.count(host)) for host, count in set(nodes)}
        # Nodes of unequal size are treated as one, which is slower but right.
        self.node_size = per_node.pop() if len(per_node) == 1 else self.size

    def exchange(self, doing: str, value: Any = None) -> list[Any]:
        """Every rank's small, picklable `value`. All ranks call this with the same description of what they do."""
        return self.agreement.meet(doing, value)

    @contextlib.contextmanager
    def failing_together(self, doing: str) -> Iterator[None]:
        """A truezero error that the block raises on any rank is raised on all. The block must not communicate."""
        failure = None
        try:
            yield
        except TruezeroError as error:
            failure = error
        reports = self.exchange(doing, failure and (type(failure), str(failure)))
        if failure:
            raise failure
        for rank, report in enumerate(reports):
            if report:
                raise report[0](f"On rank {rank}: {report[1]}")

    def group(self, purpose: str, size: int | None = None, stride: int = 1, *, on_host: bool = False) -> Group:
        """This rank's group of `size` ranks that lie `stride` apart. All ranks ask for their groups in the same order.

        Groups of different purposes are separate, so that their traffic does not queue behind each other.
        """
        size = size or self.size
        key = purpose, size, stride
        if key not in self._groups:
            span = size * stride
            firsts = [start + offset for start in range(0, self.size, span) for offset in range(stride)]
            families = [range(first, first + span, stride) for first in firsts]
            own = next(ranks for ranks in families if self.rank in ranks)
            handle = self._new_handle(families, on_host) if size > 1 else None
            self._groups[key] = Group(handle, own, self.rank, self.watch)
        return self._groups[key]

    def set_timeout(self, seconds: float) -> None:
        """Bound each wait for another rank. At the default, the timeout given to `init_distributed` counts."""
        if seconds == DEFAULT_TIMEOUT_SECONDS and _requested_timeout:
            seconds = _requested_timeout.total_seconds()
        if seconds != self.watch.timeout.total_seconds():
            self.watch.timeout = timedelta(seconds=seconds)
            for group in self._groups.values():
                if group.handle is not None:
                    torch_private.set_group_timeout(group.handle, self.watch.timeout)

    def _new_handle(self, families: Sequence[range], on_host: bool) -> Any:
        backend = None
        if dist.get_backend() != "fake" and (on_host or self.device.type == "cpu" or dist.get_backend() == "gloo"):
            backend = "gloo"
        with self.watch.communicating():
            handle, _ = dist.new_subgroups_by_enumeration(
                [list(ranks) for ranks in families], timeout=self.watch.timeout, backend=backend
            )
        return handle


_world: World | None = None
_requested_timeout: timedelta | None = None


def get_world() -> World:
    """The first call starts the process groups, so all ranks make it."""
    global _world
    if _world is None or _world.default_group is not dist.group.WORLD:
        init_distributed()
        _world = World()
    return _world
