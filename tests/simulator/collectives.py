"""The back end "simccl", which keeps NCCL's rules."""

import torch
import torch.distributed as dist

from simulator.card import NcclBuffers
from simulator.readings import launched, sent


class Work(dist._Work):
    """As with NCCL: waiting holds up the current stream and not the host, and the tensors live until then."""

    def __init__(self, event, tensors):
        super().__init__()
        self.event, self.tensors = event, tensors

    def wait(self, timeout=None):
        self.event.wait()
        self.tensors = None
        return True

    def is_completed(self):
        return True  # gloo has moved the data. The current stream must still wait.


class Communicator(dist.ProcessGroup):
    """Takes only dense device tensors, and has a stream of its own.

    gloo moves the data at once, so ranks that launch collectives of two communicators in different orders hang, as they
    may on NCCL.
    """

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo, self.stream = dist.ProcessGroupGloo(store, rank, size, timeout), torch.Stream("sim")
        self.buffers = NcclBuffers(size)

    def getBackendName(self):
        return "simccl"

    @property
    def group_name(self):
        return dist.distributed_c10d._world.pg_names[self]

    def _run(self, name, outputs, inputs, share, move):
        """`move(outputs, inputs)` gets both as CPU tensors. `share` is the bytes sent for each byte of `inputs`."""
        if not all(tensor.is_contiguous() for tensor in (*outputs, *inputs)):
            raise ValueError("Tensors must be contiguous")
        self.buffers.connect(name)
        self.stream.wait_stream(torch.accelerator.current_stream())
        with self.stream, torch._C.DisableTorchFunction(), torch.inference_mode():
            read = [torch.ops.sim.access(tensor, False, name).clone() for tensor in inputs]
            move([torch.ops.sim.access(tensor, True, name) for tensor in outputs], read)
        sent["collectives"] += 1
        launched[self.group_name, name] += 1
        sent["bytes sent"] += int(share * sum(tensor.nbytes for tensor in inputs))
        return Work(self.stream.record_event(), (outputs, inputs))

    def _swap(self, outputs, inputs):
        flat = [[tensor.reshape(-1).view(torch.uint8) for tensor in side] for side in (outputs, inputs)]
        sizes = [[len(part) for part in side] for side in flat]
        received = torch.empty(sum(sizes[0]), dtype=torch.uint8)
        self.gloo.alltoall_base(received, torch.cat(flat[1]), *sizes).wait()
        for part, values in zip(flat[0], received.split(sizes[0]), strict=True):
            part.copy_(values)

    def _reduced(self, values, options):
        plain = dist.AllreduceOptions()
        plain.reduceOp = getattr(options, "reduceOp", dist.ReduceOp.SUM)
        self.gloo.allreduce([values], plain).wait()
        return values

    def allreduce(self, tensors, options=None):
        def move(outputs, inputs):
            outputs[0].copy_(self._reduced(inputs[0], options))

        return self._run("all_reduce", tensors, tensors, 2 - 2 / self.size(), move)

    def broadcast(self, tensors, options):
        def move(outputs, inputs):
            self.gloo.broadcast(inputs[0].reshape(-1).view(torch.uint8), options.rootRank).wait()
            outputs[0].copy_(inputs[0])

        return self._run("broadcast", tensors, tensors, 1, move)

    def allgather(self, outputs, inputs, options=None):
        def move(outputs, inputs):
            self._swap(outputs, inputs * self.size())

        return self._run("all_gather", outputs[0], inputs, self.size() - 1, move)

    def all_gather_single(self, output, part, options=None):
        """In place, this rank's part keeps its values, so it counts as read and not as written."""
        before, own, after = output.view(self.size(), -1).tensor_split([self.rank(), self.rank() + 1])
        written = [before, after] if own.data_ptr() == part.data_ptr() else [before, after, own]

        def move(outputs, inputs):
            own_row = outputs[2] if len(outputs) == 3 else torch.empty_like(inputs[0])
            self._swap([*outputs[0], own_row, *outputs[1]], inputs * self.size())

        return self._run("all_gather", written, [part], self.size() - 1, move)

    def reduce_scatter_single(self, output, whole, options=None):
        def move(outputs, inputs):
            outputs[0].view(-1).copy_(self._reduced(inputs[0], options).view(self.size(), -1)[self.rank()])

        return self._run("reduce_scatter", [output], [whole], 1 - 1 / self.size(), move)

    def alltoall(self, outputs, inputs, options=None):
        return self._run("all_to_all", outputs, inputs, 1 - 1 / self.size(), self._swap)

    def all_to_all_single(self, output, whole, output_sizes, input_sizes, options=None):
        def move(outputs, inputs):
            self.gloo.alltoall_base(outputs[0], inputs[0], output_sizes, input_sizes).wait()

        return self._run("all_to_all", [output], [whole], 1 - 1 / self.size(), move)

    def send(self, tensors, peer, tag):
        return self._run("send", [], tensors, 1, lambda _, inputs: self.gloo.send(inputs, peer, tag).wait())

    def recv(self, tensors, peer, tag):
        return self._run("recv", tensors, [], 0, lambda outputs, _: self.gloo.recv(outputs, peer, tag).wait())

    def barrier(self, opts=None):
        work = self.allreduce([torch.zeros(1, device="sim")])
        work.event.synchronize()
        return work

    # torch's older names for the same.
    _allgather_base, _reduce_scatter_base, alltoall_base = all_gather_single, reduce_scatter_single, all_to_all_single
