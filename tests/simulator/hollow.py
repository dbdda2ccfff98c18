"""Plays one rank of a large job on a device that holds no values, for the cost model's times and the peak memory."""

import types

import torch
import torch.distributed as dist

from simulator import attention
from simulator.accelerator import install
from simulator.card import NcclBuffers
from simulator.collectives import Communicator
from simulator.readings import sent


class Echo(Communicator):
    """One rank of a job whose other ranks do the same. Device data goes nowhere, and takes the time that it would."""

    # Bytes a second, and seconds for each collective.
    link, latency = 350e9, 20e-6

    def __init__(self, store, rank, size, timeout):
        dist.ProcessGroup.__init__(self, rank, size)
        self.stream, self.buffers = torch.Stream("sim"), NcclBuffers(size, self.link)

    def _run(self, name, outputs, inputs, share, move):
        if inputs[0].is_cpu:
            sent["host collectives"] += 1
            for output in outputs if name == "all_gather" else ():
                output.view(-1, inputs[0].numel()).copy_(inputs[0].clone().view(-1))
            return types.SimpleNamespace(wait=lambda *_: True)
        work = super()._run(name, outputs, inputs, share, lambda *_: None)
        with self.stream:
            torch.ops.sim.send(self.latency + share * sum(tensor.nbytes for tensor in inputs) / self.link)
        work.event = self.stream.record_event()
        return work

    def send(self, *args):
        return types.SimpleNamespace(wait=lambda *_: True)

    recv = send


def play_one_rank(ranks, link):
    """Make the device hollow, and this process rank 0 of `ranks`, each of which sends `link` bytes a second."""
    import torch.testing._internal.distributed.fake_pg  # A later import would take the name "fake" back.

    install()
    torch.ops.sim.make_hollow()
    attention.replace_sdpa()
    Echo.link = link
    dist.Backend.register_backend("fake", Echo, devices=["cpu", "sim"])
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
