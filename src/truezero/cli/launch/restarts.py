"""A rendezvous at a fixed address whose ranks can be restarted.

torchrun's static rendezvous keeps one store for all attempts, where restarted ranks would read the addresses of dead
ones. Here rank 0 of each later attempt hosts a new store, on a free port that node 0 announces in the first store.
"""

import argparse
import functools
import time

from torch.distributed import DistStoreError, Store
from torch.distributed.elastic.rendezvous import (
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
    rendezvous_handler_registry,
)
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint
from torch.distributed.elastic.utils.distributed import get_free_port

_BACKEND = "truezero-static"


class _Rendezvous(StaticTCPRendezvous):
    _attempt = -1

    def get_backend(self) -> str:
        return _BACKEND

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


def _create(node_rank: int, params: RendezvousParameters) -> _Rendezvous:
    host, port = parse_rendezvous_endpoint(params.endpoint, default_port=29500)
    return _Rendezvous(host, port, node_rank, params.max_nodes, params.run_id, int(params.config["timeout"]))


def allow(args: argparse.Namespace) -> None:
    """Put this rendezvous in place of the static one, if the job may restart."""
    if args.max_restarts and args.rdzv_backend == "static" and not args.standalone:
        rendezvous_handler_registry.register(_BACKEND, functools.partial(_create, args.node_rank))
        args.rdzv_endpoint = args.rdzv_endpoint or f"{args.master_addr}:{args.master_port}"
        args.rdzv_backend, args.node_rank = _BACKEND, 0  # or torchrun warns that it ignores the node's rank
