"""Two test hosts: network namespaces joined by a veth pair. That needs Linux, iproute2 and root."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

HOSTS = ("10.0.0.1", "10.0.0.2")
LINK = "veth0"


@contextlib.contextmanager
def two_hosts():
    def ip(*arguments):
        subprocess.run(["ip", *arguments], check=True)

    names = [f"truezero-{os.getpid()}-{node}" for node in range(2)]
    with contextlib.ExitStack() as cleanup:
        for name in names:
            ip("netns", "add", name)
            cleanup.callback(ip, "netns", "delete", name)
        ip("link", "add", LINK, "netns", names[0], "type", "veth", "peer", "name", LINK, "netns", names[1])
        for name, address in zip(names, HOSTS, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", LINK)
            for device in ("lo", LINK):
                ip("-n", name, "link", "set", device, "up")
        yield names


def launch(arguments, ranks_per_host=2):
    """Run a script on both hosts. The ranks of one host reach each other through its loopback device."""
    env = os.environ | {"GLOO_SOCKET_IFNAME": LINK, "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    env |= {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--nproc-per-node={ranks_per_host}"]
    with two_hosts() as names, contextlib.ExitStack() as cleanup:
        nodes = []
        for node, name in enumerate(names):
            command = [*torchrun, f"--node-rank={node}", f"--master-addr={HOSTS[0]}", *arguments]
            nodes.append(cleanup.enter_context(subprocess.Popen(["ip", "netns", "exec", name, *command], env=env)))
            cleanup.callback(nodes[-1].terminate)
        if any(node.wait() for node in nodes):
            sys.exit("A rank failed.")


def bytes_at_interface():
    """In both directions, with all headers."""
    import torch.distributed as dist

    dist.barrier()
    total = sum(int(Path(f"/sys/class/net/{LINK}/statistics/{way}_bytes").read_text()) for way in ("rx", "tx"))
    dist.barrier()
    return total
