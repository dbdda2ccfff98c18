"""Puts forked ranks on two hosts: network namespaces that a cable joins, with names that resolve to the loopback."""

import ctypes
import os
import shutil
import socket
import subprocess
import time

import pytest

from support.ranks import run_ranks

_NEW_NETWORK, _NEW_NAME = 0x40000000, 0x04000000
# Each host has both. The master is reached through the first.
NETWORKS = {"slow0": "10.9.0", "fast0": "10.9.1"}


def _unshare():
    return ctypes.CDLL(None).unshare(_NEW_NETWORK | _NEW_NAME) == 0


def _ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True)


def _wait_for(path):
    while not (path.exists() and path.read_text()):
        time.sleep(0.01)
    return path.read_text()


def on_two_hosts(function, folder, env=None):
    """One rank on each, with no process group yet. Rank 0 knows the master by its own name, as on Ubuntu."""
    if not shutil.which("ip") or not run_ranks(_unshare, 1, connect=False)[0]:
        pytest.skip("Network namespaces need root and the ip command.")

    def main():
        rank = int(os.environ["RANK"])
        assert _unshare()
        socket.sethostname(f"127.0.1.{rank + 1}")
        (folder / f"host{rank}").write_text(str(os.getpid()))
        if rank == 0:
            for name in NETWORKS:
                _ip("link", "add", name, "type", "veth", "peer", "name", name, "netns", _wait_for(folder / "host1"))
            (folder / "cables").write_text("laid")
        _wait_for(folder / "cables")
        _ip("link", "set", "lo", "up")
        for name, network in NETWORKS.items():
            _ip("address", "add", f"{network}.{rank + 1}/24", "dev", name)
            _ip("link", "set", name, "up")
        (folder / f"up{rank}").write_text("up")
        _wait_for(folder / f"up{1 - rank}")
        while subprocess.run(["ip", "link", "show", "up"], capture_output=True, text=True).stdout.count("state UP") < 2:
            time.sleep(0.05)
        os.environ["MASTER_ADDR"] = f"{NETWORKS['slow0']}.1" if rank else socket.gethostname()
        del os.environ["GLOO_SOCKET_IFNAME"]
        os.environ.update(env or {})
        return function()

    return run_ranks(main, 2, per_node=1, connect=False, seconds=90)
