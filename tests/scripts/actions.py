"""What a drawn script can do. Each action runs on an engine and on the plain model that it must equal."""

import contextlib
import copy
import functools
import signal
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from weights.twins import Twins, noise, other_state, refused, small

from scripts.optimizers import GlobalNorm, Lookahead, RowWise
from support.training import close, config, masters, squared, start
from truezero import utils
from truezero.core.runtime import info_of, runtime
from truezero.errors import UsageError
from truezero.zero import GatheredParameters

NAMES = [name for name, _ in small().named_parameters()]
OPTIMIZERS = {
    "sgd": lambda params: torch.optim.SGD(params, lr=0.05, momentum=0.5),
    "adam": lambda params: torch.optim.AdamW(params, lr=0.003, eps=0.1),
    "row_wise": RowWise,
    "global_norm": GlobalNorm,
    "lookahead": Lookahead,
}
WAYS = (
    *("declared", "undeclared", "in_place", "data", "view", "rebind", "load_state_dict", "safe_full", "safe_local"),
    *("refused", "swap", "broadcast", "numpy", "ds_tensor"),
)


@functools.cache
def subgroups():
    return [(members, dist.new_group(members)) for members in ([0, 1], [1, 2], [0, dist.get_world_size() - 1])]


def partly_frozen():
    model = small()
    model.blocks[1][0].requires_grad_(False)
    return model


@contextlib.contextmanager
def signalled(number, handler, calls, when):
    """Raise a signal at the `calls`th Python call at which `when()` holds, or else at the end of the block."""

    def count(frame, event, argument):
        nonlocal calls
        if event == "call" and when() and (calls := calls - 1) == 0:
            signal.raise_signal(number)

    earlier = signal.signal(number, handler)
    sys.setprofile(count)
    try:
        yield
        sys.setprofile(None)
        if calls > 0:
            signal.raise_signal(number)
    finally:
        sys.setprofile(None)
        signal.signal(number, earlier)


class Script:
    """Its public methods are the actions. `draw` gives the same numbers on every rank."""

    # Each as often as it is to be drawn.
    ACTIONS = ("train",) * 10 + ("write",) * 5 + ("edit_gradient",) * 3 + ("edit_state", "evaluate") * 2
    ACTIONS += ("read_alone", "interrupt", "interrupt", "save", "load", "preempt", "fail_in_update") + ("compare",) * 4
    LENGTH, ENDING = 30, ("train", "train", "compare")

    def __init__(self, draw, folder):
        self.draw, self.folder, self.subgroups, self.rank = draw, folder, subgroups(), dist.get_rank()
        self.accumulation, self.precision = draw.choice([1, 2]), draw.choice([None, "bf16", "fp16"])
        self.kind = draw.choice(list(OPTIMIZERS))
        self.done = []
        self.saved, self.saves, self.has_run_backward = None, 0, False

    def start(self):
        self.twins = Twins(self._settings(), partly_frozen, OPTIMIZERS[self.kind])

    def close(self):
        self.twins.engine.destroy()

    def _settings(self):
        stage, ranks = self.draw.choice([0, 1, 2, 3, 3, 3]), dist.get_world_size()
        options = [{"offload_optimizer": {"device": "cpu"}}, {"reduce_bucket_size": 10}]
        if stage == 3:
            options += [{"stage3_max_reuse_distance": 10**9}, {"stage3_param_persistence_threshold": 20}]
            options += [{"offload_param": {"device": "cpu"}}]
            options += [{self.draw.choice(["zero_hpz_partition_size", "mics_shard_size"]): 2}] * (ranks == 4)
        zero = {key: value for option in options if self.draw.random() < 0.35 for key, value in option.items()}
        return config(stage, self.accumulation, precision=self.precision, **zero)

    def __str__(self):
        return f"{self.kind}, {self.twins.settings}"

    def _parameter(self, trainable=False):
        name = self.draw.choice([name for name in NAMES if not trainable or "blocks.1.0" not in name])
        return name, self.twins.model.get_parameter(name), self.twins.masters[name]

    def _some_rank(self):
        return self.draw.randrange(dist.get_world_size())

    def _own_instant(self):
        return [int(10 ** self.draw.uniform(0, 3.3)) for _ in range(dist.get_world_size())][self.rank]

    def compare(self):
        self.twins.check_forward()  # Before reading the masters, which would commit any edit.
        close(masters(self.twins.model), self.twins.masters, 0)

    # Training.

    def train(self):
        """Whichever of backward and step comes next."""
        (self.twins.step if self.has_run_backward else self.twins.backward)()
        self.has_run_backward = not self.has_run_backward

    def interrupt(self):
        """Ctrl-C, at another instant on each rank."""
        twins, instant = self.twins, self._own_instant()
        interrupting = signalled(
            signal.SIGINT, signal.default_int_handler, instant, lambda: runtime.executor.guard.is_mine
        )
        if self.has_run_backward:
            with pytest.raises(KeyboardInterrupt), interrupting:
                twins.engine.step()
            twins.follow_step()
        elif self.draw.random() < 0.5:
            with pytest.raises(KeyboardInterrupt), interrupting:
                squared(twins.engine, self.rank, 0)
            return
        else:
            twins.steps += 1
            loss = squared(twins.engine, self.rank, twins.steps)
            with pytest.raises(KeyboardInterrupt), interrupting:
                twins.engine.backward(loss)
            twins.follow_backward()
        self.has_run_backward = not self.has_run_backward

    def evaluate(self):
        """Ranks may run other blocks, another number of times, and then meet in a collective."""
        paths = [self.draw.choice([[], [[0]], [[1]], [None], [[1, 0], [0]]]) for _ in range(dist.get_world_size())]
        with torch.inference_mode():
            for path in paths[self.rank]:
                close(*(squared(model, 0, 0, path=path) for model in (self.twins.engine, self.twins.plain)), 1e-7)
        self.collective()

    def read_alone(self):
        reader, in_thread, found = self._some_rank(), self.draw.random() < 0.3, []

        def read():
            found.append({name: values.clone() for name, values in self.twins.model.state_dict().items()})

        if self.rank == reader:
            thread = threading.Thread(target=read)
            (thread.start(), thread.join()) if in_thread else read()
            close(found, [self.twins.plain.state_dict()], 0)
        self.collective()

    def collective(self):
        for ranks, group in self.draw.sample(self.subgroups, self.draw.randrange(3)):
            if self.rank in ranks:
                dist.all_reduce(total := torch.tensor(self.rank), group=group)
                assert total == sum(ranks)
        dist.all_reduce(count := torch.ones(()), async_op=True).wait()
        assert count == dist.get_world_size()

    # Edits.

    def write(self):
        twins, way, rank, seed = self.twins, self.draw.choice(WAYS), self._some_rank(), self.draw.randrange(99)
        name, param, master = self._parameter()
        values = noise(param, seed)
        self.done.append(f"({way} {name})")

        def half(model):
            model.get_parameter(name).data[::2] = values[::2]

        def gathered(model):
            with GatheredParameters(param, modifier_rank=rank if way == "declared" else None):
                if way == "undeclared" or self.rank == rank:
                    half(model)

        def through_numpy(model):
            model.get_parameter(name).detach().view(torch.uint8).numpy()[:] = values.view(torch.uint8).numpy()

        def broadcast(model):
            dist.broadcast(values if self.rank == rank else model.get_parameter(name), rank)
            model.get_parameter(name).data.copy_(values) if self.rank == rank else None
            dist.barrier()

        if way in ("declared", "undeclared"):
            twins.edit(gathered, half)
        elif way == "in_place":
            twins.edit(torch.no_grad()(lambda model: model.get_parameter(name).lerp_(values, 0.5)))
        elif way == "data":
            twins.edit(half)
        elif way == "view":
            twins.edit(lambda model: model.get_parameter(name)[1].data.copy_(values[1]))
        elif way == "numpy":
            twins.edit(through_numpy)
        elif way == "broadcast":
            twins.edit(broadcast, lambda model: model.get_parameter(name).data.copy_(values))
        elif way == "rebind":
            twins.edit(lambda model: setattr(model.get_parameter(name), "data", values.clone()))
        elif way == "swap":
            kept, param.data = param.data, values
            with torch.no_grad():
                squared(twins.engine, 0, 0)
            param.data = kept
        elif way == "load_state_dict":
            twins.edit(lambda model: model.load_state_dict(other_state(model, seed)))
        elif way == "refused":
            self.compare()
            with refused(name):
                with GatheredParameters(param):
                    if self.rank == rank:
                        param.data.add_(1)
                utils.safe_get_full_fp32_param(param)
        else:
            self._write_master(way, name, param, master, seed)

    def _write_master(self, way, name, param, master, seed):
        if way == "ds_tensor" and hasattr(param, "ds_tensor"):
            originals = {name: master.clone()} | self.twins.originals
            param.ds_tensor.neg_(), master.neg_()
            self.twins.round_masters()
            self.twins.originals = originals
        else:
            master.copy_(noise(master if param.requires_grad else param, seed))
            if way == "safe_full":
                utils.safe_set_full_fp32_param(param, master)
            else:
                utils.safe_set_local_fp32_param(param, master.view(-1)[info_of(param).piece.in_tensor])
            self.twins.round_masters([name])

    def edit_gradient(self):
        (_, param, master), way = self._parameter(trainable=True), self.draw.randrange(6)
        assert (param.grad is None) == (master.grad is None)
        if master.grad is None:
            return
        if way == 0:
            param.grad.mul_(0.3), master.grad.mul_(0.3)
        elif way == 1:
            param.grad[1:2] = master.grad[1:2] = 0
        elif way == 2:
            param.grad = noise(param, 7) / 8
            master.grad = (noise(param, 7) / 8).float()
        elif way == 3:
            param.grad.data.clamp_(-0.25, 0.25), master.grad.clamp_(-0.25, 0.25)
        elif way == 4:
            param.grad.zero_(), master.grad.zero_()
        else:
            param.grad.fill_(0.125), master.grad.fill_(0.125)
            dist.all_reduce(param.grad.data)
            param.grad /= dist.get_world_size()

    def edit_state(self):
        (_, param, master), way = self._parameter(trainable=True), self.draw.randrange(5)
        pair = self.twins.engine.optimizer.state.get(param, {}), self.twins.optimizer.state.get(master, {})
        assert pair[0].keys() == pair[1].keys()
        keys = sorted(key for key, value in pair[1].items() if value.ndim and key != "exp_avg_sq")
        for state in pair if keys else ():
            if way == 0:
                state[keys[0]].mul_(0.5)
            elif way == 1:
                state[keys[0]][1] = 0
            elif way == 2:
                state[keys[0]] = state[keys[0]].flip(0)
            elif way == 3:
                state.clear()
        if keys and way == 4:
            close(pair[0][keys[0]].clone(), pair[1][keys[0]], 1e-5)

    # Saving and loading.

    def save(self):
        self.saves += 1
        self.twins.engine.save_checkpoint(self.folder, str(self.saves))
        self._remember()

    def _remember(self):
        twins = self.twins
        grads = [master.grad for master in twins.masters.values()]
        self.saved = copy.deepcopy((twins.masters, grads, twins.optimizer.state_dict(), self.has_run_backward))

    def preempt(self):
        """SIGTERM during a step, with a handler that saves."""
        if self.has_run_backward:
            engine, self.saves = self.twins.engine, self.saves + 1

            def handler(*_):
                engine.save_checkpoint(self.folder, str(self.saves))

            with signalled(signal.SIGTERM, handler, self._own_instant(), lambda: runtime._transaction is not None):
                engine.step()
            self.twins.follow_step()
            self.has_run_backward = False
            self._remember()

    def fail_in_update(self):
        twins, rank = self.twins, self._some_rank()
        if not (self.saved and self.has_run_backward and twins.engine.is_gradient_accumulation_boundary()):
            return
        updater = twins.engine.optimizer.updater
        name = "_call" if updater.whole_tensors else "_update_flat"

        def fail(*args):
            raise UsageError("planted") if updater.whole_tensors else torch.OutOfMemoryError("planted")

        with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="planted"):
            if self.rank == rank:
                patch.setattr(updater, name, fail)
            twins.engine.step()
        with pytest.raises(UsageError, match="half done"):
            twins.engine.save_checkpoint(self.folder, "never")
        self.load()

    def load(self):
        if not self.saved:
            return
        twins, (saved_masters, grads, optimizer_state, self.has_run_backward) = self.twins, copy.deepcopy(self.saved)
        if self.draw.random() < 0.3:
            twins.settings, twins.model = self._settings(), partly_frozen()
            twins.engine = start(
                twins.model, twins.settings, lambda model: OPTIMIZERS[self.kind](list(model.parameters()))
            )
        twins.engine.load_checkpoint(self.folder, str(self.saves))
        for (name, master), grad in zip(twins.masters.items(), grads, strict=True):
            master.copy_(saved_masters[name])
            master.grad = grad
        twins.optimizer.load_state_dict(optimizer_state)
        twins.round_masters()
        if self.has_run_backward and self.draw.random() < 0.5:  # The loop starts again at its forward.
            squared(twins.engine, self.rank, 0)
            twins.follow_step()
            self.has_run_backward = False
