"""An engine beside the plain mixed-precision training that it must equal, and the settings to try them under."""

import contextlib

import pytest
import torch
import torch.distributed as dist

from support.training import Stack, close, config, masters, seeded, squared, start, weights
from truezero.errors import UsageError

DTYPES = {None: torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def small():
    return Stack(depth=2)


def plain_sgd(params):
    return torch.optim.SGD(params, lr=0.05, momentum=0.5)


class Twins:
    """`plain` computes in the engine's dtype, and its optimizer steps `self.masters`."""

    def __init__(self, settings, build=small, optimizer=plain_sgd, model=None):
        self.settings, self.steps = settings, 0
        self.model, self.plain = model or seeded(build), seeded(build)
        self.engine = start(self.model, settings, lambda model: optimizer(list(model.parameters())))
        dtype = self.engine.settings.dtype
        self.masters = {
            name: (param if param.requires_grad else param.to(dtype)).detach().float().clone()
            for name, param in self.plain.named_parameters()
        }
        self.plain.to(dtype)
        # The masters before the edits since the last update.
        self.originals = {}
        self.optimizer = optimizer(list(self.masters.values()))

    def edit(self, action, plain_action=None):
        """Run `action(model)` on both. Elements that have their former 16-bit value keep their master's bits."""
        action(self.model)
        (plain_action or action)(self.plain)
        for name, param in self.plain.named_parameters():
            master, values = self.masters[name], param.detach()
            original = self.originals.setdefault(name, master.clone())
            restored = torch.where(original.to(values.dtype) == values, original, values)
            master.copy_(torch.where(master.to(values.dtype) == values, master, restored))

    def round_masters(self, changed=None):
        """After the masters, or those named in `changed`, were written in fp32."""
        self.originals = {name: old for name, old in self.originals.items() if changed and name not in changed}
        for name, param in self.plain.named_parameters():
            param.data.copy_(self.masters[name])

    def backward(self):
        self.steps += 1
        self.engine.backward(squared(self.engine, dist.get_rank(), self.steps))
        self.follow_backward()

    def follow_backward(self):
        scale, ranks = self.engine.loss_scale(), dist.get_world_size()
        share = scale / self.settings["gradient_accumulation_steps"]
        for rank in range(ranks):
            self.plain.zero_grad()
            (squared(self.plain, rank, self.steps) * share).backward()
            for master, param in zip(self.masters.values(), self.plain.parameters(), strict=True):
                if param.grad is not None:
                    master.grad = param.grad.float() / (scale * ranks) + (0 if master.grad is None else master.grad)

    def step(self):
        self.engine.step()
        self.follow_step()

    def follow_step(self):
        if self.engine.was_step_applied():
            self.optimizer.step()
            self.optimizer.zero_grad()
            found = masters(self.model)
            close(found, self.masters, 1e-6)
            # Sums in another order differ in the last bit, which could tip a later rounding to 16 bits.
            for name, master in self.masters.items():
                master.copy_(found[name])
            self.round_masters()

    def train(self):
        for _ in range(self.settings["gradient_accumulation_steps"]):
            self.backward()
            self.step()
        assert self.engine.was_step_applied()

    def check_forward(self):
        with torch.no_grad():
            close(squared(self.engine, dist.get_rank(), 0), squared(self.plain, dist.get_rank(), 0), 1e-7)

    def check_weights(self):
        found = masters(self.model), weights(self.model)
        close(found, (self.masters, dict(self.plain.named_parameters())), 0)

    def check(self):
        """The next forward and the next update use the weights of the plain model."""
        self.check_forward()
        self.check_weights()
        self.train()


def _setup(stage, precision, marks=pytest.mark.slow, **zero):
    label = "-".join([f"stage{stage}", *zero, precision or "fp32"])
    ranks = 4 if {"zero_hpz_partition_size", "mics_shard_size"} & zero.keys() else 2
    return pytest.param(config(stage, precision=precision, **zero), ranks, id=label, marks=marks)


# Each way to hold the weights. In fp32 a buffer may be the master itself, and in 16 bits it is a rounded copy.
everywhere = pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        _setup(1, None, marks=()),
        _setup(2, "fp16", marks=()),
        _setup(3, "bf16", marks=()),
        _setup(0, None),
        _setup(0, "bf16"),
        _setup(3, None),
        _setup(3, "fp16", stage3_max_reuse_distance=10**9, stage3_param_persistence_threshold=20),
        _setup(3, "bf16", zero_hpz_partition_size=2),
        _setup(3, None, mics_shard_size=2),
        _setup(3, "bf16", offload_param={"device": "cpu"}, offload_optimizer={"device": "cpu"}),
    ],
)


def run_scenario(scenario, settings, **options):
    """On a rank: run `scenario(twins)` on a new engine that has taken one step. The engine must be sound afterwards."""
    twins = Twins(settings, **options)
    twins.train()
    scenario(twins)
    twins.check()


@contextlib.contextmanager
def refused(name):
    with pytest.raises(UsageError, match=rf"(?s){name}.*modifier_rank"):
        yield
    dist.barrier()  # No rank is left waiting inside truezero.


def noise(like, seed):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)).mul(0.2).to(like.dtype)


def other_state(model, seed):
    return {name: noise(param, seed + at) for at, (name, param) in enumerate(model.named_parameters())}
