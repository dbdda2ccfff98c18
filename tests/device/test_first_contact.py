"""What differs on a real cluster: NCCL's memory and errors, streams, the profiler, and paged state."""

import contextlib
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import simulator
import truezero
from device import internals
from device.cases import case, device, variants
from simulator.readings import launched
from support.training import Stack, close, config, masters, parity, same_weights, seeded, sgd, start, train, train_plain
from truezero.errors import UsageError


@contextlib.contextmanager
def collectives():
    """Yields a list that afterwards has the group and the name of each kind of collective that the block launched."""
    before, found = launched.copy(), []
    yield found
    found += launched - before


@pytest.mark.usefixtures("only_simulated")
@variants("sharded_build", {"zero.Init": True, "whole": False})
@case(ranks=3)
def test_no_all_to_all_unless_the_job_chose_one(sharded_build):
    settings = config(3, stage3_gather_16bit_weights_on_model_save=True)
    with collectives() as found, internals.with_broadcasts_of(50):
        plain = seeded(Stack).to(device())
        with truezero.zero.Init(config=settings) if sharded_build else contextlib.nullcontext():
            model = seeded(Stack, dist.get_rank())
        engine = start(model, settings)
        close(train(engine, range(2)), train_plain(plain, sgd(plain), range(2)))
        close(masters(model), dict(plain.named_parameters()))
        engine.save_16bit_model(".")
        engine.save_checkpoint(".")
        engine.load_checkpoint(".")
    assert found and "all_to_all" not in {name for _, name in found}


@pytest.mark.usefixtures("only_simulated")
@variants("zero", {"plain": {}, "qgZ": {"zero_quantized_gradients": True}}, slow={"MiCS": {"mics_shard_size": 2}})
@case(ranks=4, nodes=2)
def test_initialize_has_used_every_collective_that_training_uses(zero):
    internals.reconnect()
    with collectives() as at_start:
        engine = start(seeded(Stack), config(3, **zero))
    with collectives() as in_training:
        train(engine, range(2))
    assert in_training and set(in_training) <= set(at_start)


@pytest.mark.usefixtures("only_simulated")
@case(ranks=1)
def test_a_single_rank_calls_the_back_end():
    engine = start(seeded(Stack), config(3))
    with collectives() as found:
        train(engine, range(1))
    assert {"all_gather", "reduce_scatter", "all_reduce"} <= {name for _, name in found}


@case
def test_stage_0_names_the_back_end():
    with mock.patch("truezero.log.inform") as inform:
        start(seeded(Stack), config(0))
    assert dist.get_world_size() == 1 or f"over {dist.get_backend()}," in inform.call_args_list[0].args[0]


class Streamed(Stack):
    """Runs every other block on a side stream, with the waits that plain PyTorch needs."""

    def forward(self, x):
        main = torch.accelerator.current_stream()
        self.side = getattr(self, "side", None) or torch.Stream(x.device)
        self.side.wait_stream(main)
        x.record_stream(self.side)
        first = self.blocks[0](x)
        with self.side:
            second = self.blocks[1](x)
        third = self.blocks[2](x)
        main.wait_stream(self.side)
        second.record_stream(main)
        return self.head(first + second + third)


@variants(
    "settings",
    {"stage 3": config(3), "kept": config(3, 2, stage3_max_reuse_distance=10**9)},
    slow={"stage 2": config(2, reduce_bucket_size=1), "offload": config(3, offload_param={"device": "cpu"})},
)
@case
def test_a_block_on_a_side_stream(settings):
    if device().type != "cpu":
        parity(Streamed, settings)


@case
def test_the_profiler_records_shapes_beside_sharded_parameters():
    engine = start(seeded(Stack), config(3))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        train(engine, range(2))
    shapes = [event.input_shapes for event in profile.events() if event.name == "aten::linear"]
    assert shapes[:2] == [[[4, 11], [17, 11], [17]], [[4, 17], [11, 17], [11]]]
    assert Counter(map(str, shapes))["[[4, 11], [3, 11], [3]]"] == 2


@variants(
    "options",
    {
        "reduce-overhead": {"mode": "reduce-overhead"},
        "option": {"compile_kwargs": {"options": {"triton.cudagraphs": True}}},
    },
    slow={"max-autotune": {"mode": "max-autotune"}, "backend": {"backend": "cudagraphs"}},
)
@case
def test_cuda_graphs_are_refused(options):
    if device().type != "cpu":
        with pytest.raises(UsageError, match="cannot use CUDA graphs"):
            start(seeded(Stack), config(3)).compile(**options)


@case
def test_constructors_make_their_tensors_on_the_device():
    class Masked(nn.Linear):
        def __init__(self):
            super().__init__(11, 11)
            self.mask = torch.arange(11) * torch.Tensor([2.0]) < torch.linspace(0, 9, 2).numpy()[1].item()
            self.order = torch.randperm(11, generator=torch.Generator().manual_seed(0))
            with torch.device("meta"):
                self.sketch = torch.empty(3)

        def forward(self, x):
            return super().forward(x) * self.mask

    with truezero.zero.Init(config=config(3)):
        model = Masked()
    assert (model.mask.device, model.order.device, model.sketch.device.type) == (device(), device(), "meta")
    assert torch.empty(1).is_cpu and torch.Tensor(1).is_cpu
    assert train(start(model, config(3)), range(1))[0] > 0


@pytest.mark.usefixtures("only_simulated")
@case
def test_frozen_weights_under_autocast_cost_no_host_waits():
    def waits(depth):
        model = seeded(lambda: Stack(depth=depth))
        for block in model.blocks:
            block[0].requires_grad_(False)
        engine = start(model, config(3) | {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}})
        train(engine, range(2))
        before = simulator.counts()["host waits"]
        train(engine, range(1))
        return simulator.counts()["host waits"] - before

    assert waits(4) == waits(1)


class Paged(torch.optim.Optimizer):
    """Keeps state as bitsandbytes' paged optimizers do, whose kernels need CUDA."""

    is_paged = True

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    def get_state_buffer(self, param, dtype):
        buffer = torch.zeros(param.shape, dtype=dtype)
        buffer.is_paged = True
        return buffer

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            if "state1" not in self.state[param]:
                self.state[param]["state1"] = self.get_state_buffer(param, param.dtype)
            momentum = self.state[param]["state1"]
            assert momentum.is_paged and momentum.is_cpu
            param.sub_(momentum.mul_(0.5).add_(param.grad.cpu()).to(param.device), alpha=0.05)


@case
def test_paged_state_stays_paged_also_after_a_load():
    if device().type != "cpu":
        engine = parity(Stack, config(3), optimizer=lambda model: Paged(model.parameters()))
        engine.save_checkpoint(".")
        resumed = start(seeded(Stack), config(3), lambda model: Paged(model.parameters()))
        resumed.load_checkpoint(".")
        close(train(resumed, range(3, 5)), train(engine, range(3, 5)))


@case
def test_a_seed_gives_the_weights_of_a_plain_build():
    class Drawn(Stack):
        def __init__(self):
            super().__init__()
            self.table, self.gain = nn.Embedding(5, 3), nn.Parameter(torch.randn(4) * torch.rand_like(torch.ones(4)))
            nn.init.trunc_normal_(self.blocks[0][0].weight)
            nn.init.xavier_uniform_(self.blocks[1][0].weight)
            self.blocks[2][0].bias.data.normal_()

    with truezero.zero.Init(config=config(3)):
        model = seeded(Drawn)
    same_weights(model, seeded(Drawn).to(device()))
