"""Lets one device play rank 0 of a node, for the real memory and the real kernel times of a sharded job.

The other ranks are taken to hold what this one holds: the same shards and the same batch. So all values stay finite,
and two runs that cut the model alike have the same results. A collective takes the time that its bytes would on a given
link, on a stream of its own. NCCL's buffers, and the processors that its kernels take, are left out.
"""

import functools
import os

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # A later import would take the name "fake" back.


class Work(dist._Work):
    """As with NCCL: waiting holds up the current stream and not the host, and the tensors live until then."""

    def __init__(self, event=None, tensors=None):
        super().__init__()
        self.event, self.tensors = event, tensors

    def wait(self, timeout=None):
        if self.event is not None:
            self.event.wait()
        self.tensors = None
        return True


@functools.cache
def cycles_per_second():
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(2):  # The first raises the clock.
        start.record()
        torch.cuda._sleep(10**8)
        stop.record()
        stop.synchronize()
    return 1e8 / (start.elapsed_time(stop) / 1e3)


class Mirror(dist.ProcessGroup):
    # Bytes that a rank sends in a second.
    link = 350e9

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)

    def getBackendName(self):
        return "fake"

    @property
    def group_name(self):
        return dist.distributed_c10d._world.pg_names[self]

    @functools.cached_property
    def _stream(self):
        return torch.Stream(torch.accelerator.current_accelerator())

    def _run(self, tensors, sent_bytes, move):
        with torch.no_grad():
            if tensors[0].is_cpu:
                move()
                return Work()
            self._stream.wait_stream(torch.accelerator.current_stream())
            with self._stream:
                if tensors[0].is_cuda:  # One thread spins, and leaves the device to the others.
                    torch.cuda._sleep(int(sent_bytes / self.link * cycles_per_second()))
                move()
        return Work(self._stream.record_event(), tensors)

    def _reduce(self, values, options):
        if getattr(options, "reduceOp", dist.ReduceOp.SUM) == dist.ReduceOp.SUM and values.dtype != torch.uint8:
            values.mul_(self.size())

    def allreduce(self, tensors, options=None):
        return self._run(tensors, 2 * tensors[0].nbytes, lambda: self._reduce(tensors[0], options))

    def broadcast(self, tensors, options=None):
        return self._run(tensors, tensors[0].nbytes, lambda: None)

    def all_gather_single(self, whole, own, options=None):
        def move():
            first, others = whole.view(self.size(), -1).tensor_split([1])
            if first.data_ptr() != own.data_ptr():
                first.copy_(own.view(1, -1))
            others.copy_(own.view(1, -1))

        return self._run([whole, own], whole.nbytes - own.nbytes, move)

    def reduce_scatter_single(self, own, whole, options=None):
        def move():
            self._reduce(own.view(-1).copy_(whole.view(self.size(), -1)[0]), options)

        return self._run([own, whole], whole.nbytes - own.nbytes, move)

    def alltoall(self, incoming, outgoing, options=None):
        """Each rank sends what this one sends to itself, repeated or cut to the size that is expected."""

        def move():
            own = outgoing[0].view(-1)
            for part in incoming:
                for piece in part.view(-1).split(len(own)) if len(own) else ():
                    piece.copy_(own[: len(piece)])
                if not len(own):
                    part.zero_()

        return self._run([*incoming, *outgoing], sum(part.nbytes for part in outgoing[1:]), move)

    def barrier(self, opts=None):
        return Work()

    def send(self, tensors, peer, tag):
        """The receiver of a message between hosts has filled its buffer with its own."""
        return Work()

    recv = send
    # torch's older names for the same.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single


def play_one_of(ranks, device, link):
    os.environ["LOCAL_WORLD_SIZE"] = str(ranks)
    Mirror.link = link
    if device.type == "cuda":
        cycles_per_second()
    dist.Backend.register_backend("fake", Mirror, devices=sorted({"cpu", device.type}))
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
