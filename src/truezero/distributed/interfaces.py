"""Chooses the network interface for gloo.

Left alone, gloo listens on whatever the host's name resolves to. On Ubuntu that is 127.0.1.1, which no other host can
reach. It also ignores NCCL_SOCKET_IFNAME, the variable that clusters set. A job on one host takes the loopback.
"""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator

import psutil
from torch.distributed import Store, TCPStore

from truezero import torch_private
from truezero.distributed import loopback
from truezero.errors import ConfigError

_GLOO, _NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
_ONE_HOST = "one host"


def is_one_host(size: int) -> bool:
    """Whether the launcher's variables say that all `size` ranks are on this host."""
    return size == 1 or os.environ.get("LOCAL_WORLD_SIZE") == str(size)


def choose_interface(store: Store, rank: int, size: int) -> str | None:
    """The network interface for gloo, or None to leave the choice to gloo. All ranks call this."""
    known = psutil.net_if_addrs()
    if unknown := [name for name in os.environ.get(_GLOO, "").split(",") if name and name not in known and size > 1]:
        raise ConfigError(
            f"{_GLOO} names {unknown[0]}, but this host has only {', '.join(known)}. Correct or unset it."
        )
    if is_one_host(size):
        return os.environ.get(_GLOO) or loopback.interface()
    address = _reachable_address(store, rank, size)
    if address == _ONE_HOST:
        return os.environ.get(_GLOO) or loopback.interface()
    addresses = _addresses_by_interface()
    routed = next((name for name, own in addresses.items() if address in own), None)
    allowed = [name for name in addresses if _nccl_allows(name)]
    if allowed and routed not in allowed:  # Like NCCL, take these last.
        routed = min(allowed, key=lambda name: name.startswith(("lo", "docker", "virbr")))
    return os.environ.get(_GLOO) or routed


@contextlib.contextmanager
def gloo_options(interface: str | None, *, lazy: bool = False) -> Iterator[None]:
    """For the groups that are opened inside. torch takes these from the environment only.

    A `lazy` group connects two ranks when they first talk, and not all pairs at the start.
    """
    wanted = {_GLOO: interface, "TORCH_GLOO_LAZY_INIT": "1" if lazy else None}
    added = {name: value for name, value in wanted.items() if value and not os.environ.get(name)}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _reachable_address(store: Store, rank: int, size: int) -> str | None:
    """This host's address on its route to the master, or `_ONE_HOST` if all ranks reach the master by the loopback.

    On the master's own host that route may be the loopback. Those ranks take the route to a rank of another host.
    """
    inner = torch_private.without_prefixes(store)
    master = inner.host if isinstance(inner, TCPStore) else os.environ.get("MASTER_ADDR")
    key = f"truezero/route/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    key += f"/{store.add(f'{key}/calls/{rank}', 1)}"  # A store may outlive a process group.
    if address := master and _address_towards(master):
        store.set(key, address)
        return address
    if store.add(f"{key}/unrouted", 1) == size:
        store.set(key, _ONE_HOST)
    peer = store.get(key).decode()
    if peer == _ONE_HOST:  # A store in a file does not show where the other ranks are.
        return _ONE_HOST if isinstance(inner, TCPStore) else None
    return _address_towards(peer)


def _address_towards(host: str) -> str | None:
    """None for the loopback. Connecting a datagram socket only looks the route up, and sends nothing."""
    with contextlib.suppress(OSError):
        for family, kind, _, _, destination in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(destination)
                if not ipaddress.ip_address(address := probe.getsockname()[0]).is_loopback:
                    return address
    return None


def _addresses_by_interface() -> dict[str, list[str]]:
    """The IP addresses of each interface that is up."""
    stats, families = psutil.net_if_stats(), (socket.AF_INET, socket.AF_INET6)
    found = {
        name: [entry.address.partition("%")[0] for entry in entries if entry.family in families]
        for name, entries in psutil.net_if_addrs().items()
        if name in stats and stats[name].isup
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def _nccl_allows(name: str) -> bool:
    """NCCL's syntax: prefixes with commas between. A leading `^` excludes them, and `=` makes them whole names."""
    setting = os.environ.get(_NCCL, "")
    listed = setting.removeprefix("^")
    entries = [entry.partition(":")[0] for entry in listed.removeprefix("=").split(",") if entry]
    matches = name in entries if listed.startswith("=") else name.startswith(tuple(entries))
    return bool(entries) and matches != setting.startswith("^")
