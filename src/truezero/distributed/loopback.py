"""Keeps the sockets of a job on one host out of the network's reach.

torch's store, gloo and NCCL's bootstrap have no authentication, and the ranks unpickle what arrives over gloo.
"""

import contextlib
import ipaddress
import os
import socket

import psutil
from torch.distributed import TCPStore


def interface() -> str | None:
    """The name of the loopback interface, such as `lo`."""
    found = psutil.net_if_addrs().items()
    return next((name for name, entries in found if any(entry.address == "127.0.0.1" for entry in entries)), None)


def address(host: str) -> str | None:
    """The loopback address that `host` spells out, if any. What a host name resolves to does not count."""
    host = "127.0.0.1" if host == "localhost" else host.strip("[]")
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(host).is_loopback:
            return host
    return None


def confine_gloo() -> None:
    if (name := interface()) and not os.environ.get("GLOO_SOCKET_IFNAME"):
        os.environ["GLOO_SOCKET_IFNAME"] = name


def confine_nccl() -> None:
    """Set NCCL's interface for the life of the process, since NCCL reads it only at the first collective."""
    if (name := interface()) and not os.environ.get("NCCL_SOCKET_IFNAME") and not os.environ.get("NCCL_COMM_ID"):
        os.environ["NCCL_SOCKET_IFNAME"] = name


def host_store(host: str, port: int) -> TCPStore:
    """Start a store that listens on the address `host` alone. Port 0 picks a free one.

    torch's own server listens on all interfaces. While this store lives, torch's rendezvous on that port reuses it.
    """
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return TCPStore(
        host, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
