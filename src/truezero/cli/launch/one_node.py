"""The rendezvous of a job on one node, which listens only on the loopback."""

import argparse
import uuid

from torch.distributed import DistNetworkError, PrefixStore
from torch.distributed.elastic.rendezvous import (
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
    rendezvous_handler_registry,
)
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from truezero.distributed import loopback

_BACKEND = "truezero-one-node"


class _Rendezvous(StaticTCPRendezvous):
    """Hosts a new store for each attempt, so that restarted ranks do not read the addresses of dead ones."""

    def get_backend(self) -> str:
        return _BACKEND

    def next_rendezvous(self) -> RendezvousInfo:
        try:
            store = loopback.host_store(self.master_addr, self.master_port if self._store is None else 0)
        except OSError as error:
            raise DistNetworkError(f"{error.strerror}.") from error
        self._store = store
        return RendezvousInfo(PrefixStore(self.run_id, store), 0, 1, RendezvousStoreInfo(self.master_addr, store.port))


def _create(params: RendezvousParameters) -> _Rendezvous:
    host, port = parse_rendezvous_endpoint(params.endpoint, default_port=0)
    return _Rendezvous(host, port, 0, 1, params.run_id, int(params.config["timeout"]))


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
        rendezvous_handler_registry.register(_BACKEND, _create)
        args.rdzv_id = str(uuid.uuid4()) if args.standalone else args.rdzv_id
        args.rdzv_endpoint = f"[{host}]:{point[1]}" if ":" in host else f"{host}:{point[1]}"
        args.rdzv_backend, args.standalone, args.node_rank = _BACKEND, False, 0
