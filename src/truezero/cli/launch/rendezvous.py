"""Two variants of torchrun's static rendezvous: for a job on one node, and for one whose ranks may be restarted."""

import argparse
import functools
import time
import uuid

from torch.distributed import DistNetworkError, DistStoreError, PrefixStore, Store
from torch.distributed.elastic.rendezvous import (
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
    rendezvous_handler_registry,
)
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint
from torch.distributed.elastic.utils.distributed import get_free_port

from truezero.distributed import loopback

_ONE_NODE, _RESTARTABLE = "truezero-one-node", "truezero-static"


class _OneNodeRendezvous(StaticTCPRendezvous):
    """Listens only on the loopback, and hosts a new store for each attempt."""

    def get_backend(self) -> str:
        return _ONE_NODE

    def next_rendezvous(self) -> RendezvousInfo:
        try:
            store = loopback.host_store(self.master_addr, self.master_port if self._store is None else 0)
        except OSError as error:
            raise DistNetworkError(f"{error.strerror}.") from error
        self._store = store
        return RendezvousInfo(PrefixStore(self.run_id, store), 0, 1, RendezvousStoreInfo(self.master_addr, store.port))


def _one_node(params: RendezvousParameters) -> _OneNodeRendezvous:
    host, port = parse_rendezvous_endpoint(params.endpoint, default_port=0)
    return _OneNodeRendezvous(host, port, 0, 1, params.run_id, int(params.config["timeout"]))


def _meeting_point(args: argparse.Namespace) -> tuple[str, int] | None:
    """Where the options ask the ranks to meet. None for a backend that has a store of its own."""
    if args.standalone:
        return args.local_addr or "localhost", 0
    if args.rdzv_backend == "c10d":  # Jobs may share its endpoint, so each takes a free port.
        return args.local_addr or parse_rendezvous_endpoint(args.rdzv_endpoint, default_port=0)[0], 0
    if args.rdzv_backend != "static":
        return None
    if args.rdzv_endpoint:
        return parse_rendezvous_endpoint(args.rdzv_endpoint, default_port=args.master_port)
    return args.master_addr, args.master_port


def confine(args: argparse.Namespace) -> None:
    """Keep the job on the loopback. Job scripts pass the host's name as the master also for a single node."""
    loopback.confine_gloo()
    loopback.confine_nccl()
    if point := _meeting_point(args):
        host = loopback.address(point[0]) or "127.0.0.1"
        rendezvous_handler_registry.register(_ONE_NODE, _one_node)
        args.rdzv_id = str(uuid.uuid4()) if args.standalone else args.rdzv_id
        args.rdzv_endpoint = f"[{host}]:{point[1]}" if ":" in host else f"{host}:{point[1]}"
        args.rdzv_backend, args.standalone, args.node_rank = _ONE_NODE, False, 0


class _RestartableRendezvous(StaticTCPRendezvous):
    """torchrun keeps one store for all attempts, where restarted ranks would read the addresses of dead ones.

    Here rank 0 of each later attempt hosts a new store, on a free port that node 0 announces in the first store.
    """

    _attempt = -1

    def get_backend(self) -> str:
        return _RESTARTABLE

    @property
    def use_agent_store(self) -> bool:
        return self._attempt == 0

    def next_rendezvous(self) -> RendezvousInfo:
        info = super().next_rendezvous()
        self._attempt += 1
        if self._attempt == 0:
            return info
        address = RendezvousStoreInfo(self.master_addr, self._agree_on_port(info.store))
        return RendezvousInfo(info.store, info.rank, info.world_size, address)

    def _agree_on_port(self, store: Store) -> int:
        key = f"truezero/port/{self._attempt}"
        if self.rank == 0:
            store.set(key, str(get_free_port()))
        deadline = time.monotonic() + (self.timeout.total_seconds() or float("inf"))
        while not store.check([key]):  # `get` would wait in C++, where Ctrl-C is not heard
            if time.monotonic() > deadline:
                raise DistStoreError("Node 0 did not restart its ranks.")
            time.sleep(0.1)
        return int(store.get(key))


def _restartable(node_rank: int, params: RendezvousParameters) -> _RestartableRendezvous:
    host, port = parse_rendezvous_endpoint(params.endpoint, default_port=29500)
    return _RestartableRendezvous(host, port, node_rank, params.max_nodes, params.run_id, int(params.config["timeout"]))


def allow_restarts(args: argparse.Namespace) -> None:
    """Replace the static rendezvous, if the job may restart."""
    if args.max_restarts and args.rdzv_backend == "static" and not args.standalone:
        rendezvous_handler_registry.register(_RESTARTABLE, functools.partial(_restartable, args.node_rank))
        args.rdzv_endpoint = args.rdzv_endpoint or f"{args.master_addr}:{args.master_port}"
        args.rdzv_backend, args.node_rank = _RESTARTABLE, 0  # or torchrun warns that it ignores the node's rank
