"""Offloaded activations, split sequences and the budget's choices keep the device's rules and the numbers."""

import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import simulator
import truezero
from device import internals
from device.cases import case, device, variants
from support.auditing import Net, non_reentrant
from support.language import equals_one_process, language_model, settings, text
from support.training import close, config, parity, seeded, start
from truezero import recompute
from truezero.features.memory.activation_size import MicroBatch

OFFLOAD = {"offload_activations": True}


@variants("reentrant", {"non-reentrant": False}, {"reentrant": True, "no checkpoints": None})
@variants("stage", {"3": 3}, {"1": 1})
@case
def test_offloaded_activations_give_the_same_numbers(stage, reentrant):
    equals_one_process(language_model(reentrant=reentrant), settings(stage, 2, tiled_mlp=9, **OFFLOAD), tolerance=1e-4)


@case
def test_torchs_checkpoints_in_any_model_are_offloaded():
    before = simulator.counts()["bytes down"] if device().type == "sim" else None
    parity(lambda: Net(around=non_reentrant), settings(**OFFLOAD))
    assert before is None or simulator.counts()["bytes down"] - before >= 3 * 3 * 4 * 11 * 4


@pytest.mark.usefixtures("only_accelerators")
@variants("compiled", {"eager": False}, {"compiled": True})
@case(delayed=False)
def test_checkpoint_inputs_leave_the_device(compiled):
    def held_after_forward(**ours):
        engine = start(seeded(language_model(reentrant=False, num_hidden_layers=9)), settings(chunked_loss=64, **ours))
        if compiled:
            engine.compile()
        inputs = text(0, 0, length=256, device=device())
        engine.backward(engine(**inputs).loss)
        before = torch.accelerator.memory_allocated()
        loss = engine(**inputs).loss
        held = torch.accelerator.memory_allocated() - before
        engine.backward(loss)
        return held

    assert held_after_forward() - held_after_forward(**OFFLOAD) >= 9 * 3 * 256 * 32 * 4


@case
def test_a_saved_tensor_that_is_then_changed_still_raises():
    class Changing(nn.Linear):
        def forward(self, x):
            return super().forward(x).exp().mul_(2).exp()

    engine = start(Changing(4, 4), settings(**OFFLOAD))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.backward(engine(torch.ones(2, 4, device=device())).sum())
    if device().type == "sim":
        simulator.faults()  # The write races with a download whose values are never used.


VIEWS = {
    "a padded and broadcast mask": lambda values: values[:, None, :, :5].expand(3, 9, 8, 5),
    "a slice of the columns": lambda values: values[..., 3:6].transpose(0, 1),
    "a slice of the rows": lambda values: values[1],
}


class Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, view, restored):
        ctx.save_for_backward(view)
        ctx.restored = restored
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.restored += ctx.saved_tensors
        return gradient, None, None


@variants("name", {name: name for name in VIEWS})
@case(ranks=1)
def test_an_offloaded_view_comes_back_with_its_strides(name):
    view, restored = VIEWS[name](torch.randn(3, 8, 8, device=device())), []

    class Model(nn.Linear):
        def forward(self, x):
            return Saving.apply(super().forward(x), view, restored).exp().exp()

    engine = start(Model(4, 4), settings(**OFFLOAD))
    with internals.with_pinned_pieces_of(128):
        engine.backward(engine(torch.ones(2, 4, device=device())).sum())
    (got,) = restored
    assert got.stride() == view.stride() and got.untyped_storage().nbytes() <= 3 * 8 * 8 * 4
    assert device().type == "cpu" or got.untyped_storage() is not view.untyped_storage()
    close(got, view)


@pytest.mark.usefixtures("only_simulated")
@case(ranks=1)
def test_a_very_large_activation_comes_back_only_when_it_is_needed():
    def uploaded_before_the_second_block_has_its_gradient():
        model = seeded(lambda: nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))))
        engine, seen = start(model, settings(**OFFLOAD)), []
        model[2].register_full_backward_hook(lambda *_: seen.append(simulator.counts()["bytes up"]))
        loss, before = engine(torch.ones(4000, 4, device=device())).sum(), simulator.counts()["bytes up"]
        engine.backward(loss)
        return (seen[0] - before) // (4000 * 16)

    assert uploaded_before_the_second_block_has_its_gradient() == 1
    with internals.without_prefetching_activations():
        assert uploaded_before_the_second_block_has_its_gradient() == 0


@pytest.mark.usefixtures("only_simulated")
@case(ranks=1)
def test_pinned_memory_is_not_rounded_up_to_a_power_of_two():
    engine, before = start(nn.Linear(4, 4), settings(**OFFLOAD)), simulator.pinned_bytes()["reserved"]
    with internals.with_pinned_pieces_of(1 << 16):
        loss = engine(torch.ones((1 << 16) + 1, 4, device=device())).sum()
    assert simulator.pinned_bytes()["reserved"] - before < 1.01 * (1 << 20)
    engine.backward(loss)


@pytest.mark.usefixtures("only_simulated")
@case(ranks=1)
def test_activations_stay_on_the_device_when_the_host_is_full():
    before = simulator.counts()["bytes down"]
    with internals.with_host_memory(available=10**6), mock.patch.object(truezero.log, "warn_once") as warn:
        engine = start(seeded(lambda: Net(around=non_reentrant)), settings(**OFFLOAD))
        engine.backward(engine(torch.ones(400, 11, device=device())).sum())
    assert simulator.counts()["bytes down"] - before < 400 * 11 * 4 and "host memory are full" in warn.call_args.args[0]


@pytest.mark.usefixtures("only_simulated")
@case(ranks=1, delayed=False)
def test_a_shorter_batch_does_not_count_on_the_pinned_memory_of_a_longer_one():
    engine = start(nn.Linear(4, 4), settings(**OFFLOAD))

    def bytes_offloaded(rows):
        before = simulator.counts()["bytes down"]
        engine.backward(engine(torch.ones(rows, 4, device=device())).sum())
        return simulator.counts()["bytes down"] - before

    assert bytes_offloaded(4000) >= 4000 * 16
    with internals.with_host_memory(available=10**6):
        assert bytes_offloaded(3000) >= 3000 * 16
        assert bytes_offloaded(1000) < 1000 * 16


@pytest.mark.usefixtures("only_simulated")
@case(ranks=1, delayed=False)
def test_cpu_checkpointing_reaches_transformers_checkpoints():
    engine = equals_one_process(language_model(reentrant=False), ON_HOST | {"truezero": {}}, steps=1, tolerance=1e-4)
    before = simulator.counts()["bytes down"]
    loss = engine(**text(0, 0, device=device())).loss
    assert simulator.counts()["bytes down"] - before >= 2 * 3 * 24 * 32 * 4
    engine.backward(loss)


class Recomputing(nn.Module):
    """Its checkpoint takes a weight beside the input, and notes where that input lies."""

    def __init__(self):
        super().__init__()
        self.inner, self.scale = nn.Linear(11, 11), nn.Parameter(torch.rand(1, 11))

    def forward(self, x):
        x = x + 1
        self.input = weakref.ref(x.untyped_storage())
        return truezero.checkpointing.checkpoint(lambda x, scale: self.inner(x * scale).tanh(), x, self.scale[:])


ON_HOST = config(3) | {"activation_checkpointing": {"cpu_checkpointing": True}}


def recomputing():
    return nn.Sequential(nn.Linear(11, 11), Recomputing(), Recomputing())


def leaves_the_device(engine):
    loss = engine(torch.ones(4, 11, device=device())).sum()
    has_left = engine.module[1].input() is None
    engine.backward(loss)
    return has_left


@pytest.mark.usefixtures("only_accelerators")
@case
def test_cpu_checkpointing_lets_go_of_the_inputs_and_keeps_the_numbers():
    engine = parity(recomputing, ON_HOST)
    assert leaves_the_device(engine)
    engine.destroy()


@case
def test_cpu_checkpointing_ends_with_its_engine():
    start(seeded(recomputing), ON_HOST).destroy()
    assert not truezero.checkpointing.is_configured()
    assert not leaves_the_device(start(seeded(recomputing), config(3)))


@pytest.mark.usefixtures("only_accelerators")
@variants("asked", {"on": True}, {"off": False})
@case
def test_the_script_configures_checkpointing_over_the_config(asked):
    with mock.patch.object(recompute, "_configuration", recompute._Configuration()):
        truezero.checkpointing.configure(checkpoint_in_cpu=asked)
        engine = start(seeded(recomputing), config(3) if asked else ON_HOST)
        assert leaves_the_device(engine) == asked
        engine.destroy()


@case(ranks=3)
def test_split_sequences_with_everything_on():
    split = settings(sequence_parallel=torch.distributed.get_world_size(), chunked_loss=9, tiled_mlp=9, **OFFLOAD)
    equals_one_process(language_model(reentrant=False), split, "packed", tolerance=1e-4)


@pytest.mark.usefixtures("only_simulated")
@case
def test_the_savers_never_make_the_host_wait():
    engine = start(seeded(language_model(reentrant=False)), settings(chunked_loss=9, tiled_mlp=9, **OFFLOAD))
    inputs = text(0, 0, device=device())
    inputs["attention_mask"] = torch.ones(3, 1, 24, 24, dtype=torch.bool, device=device()).tril()
    for _ in range(2):
        engine.step()
        before = simulator.counts()["host waits"]
        engine.backward(engine(**inputs).loss)
    assert simulator.counts()["host waits"] == before


@pytest.mark.usefixtures("only_accelerators")
@variants("sharing", {"alone": 1}, {"split": 2})
@case(delayed=False)
def test_a_budget_turns_on_what_the_first_step_needs(sharing):
    sharing = min(sharing, torch.distributed.get_world_size())
    build = language_model(reentrant=False, vocab_size=4000, intermediate_size=512, num_attention_heads=2)
    # Short rows, since the simulator's sdpa makes the attention matrix, which a GPU's does not.
    rows, peaks = text(0, 0, length=256 * sharing, device=device()), {}
    inputs = {name: each.repeat(2, 1) for name, each in rows.items()}
    for budget in (None, 40 << 20):
        start_bytes = torch.accelerator.memory_allocated()
        torch.distributed.all_reduce(
            least := torch.tensor(start_bytes, device=device()), torch.distributed.ReduceOp.MIN
        )
        ours = {"memory_budget": int(least) + budget} if budget else {}
        engine = start(seeded(build), settings(sequence_parallel=sharing, **ours))
        torch.accelerator.reset_peak_memory_stats()
        with mock.patch.object(truezero.log, "inform") as inform:
            engine.backward(loss := engine(**inputs).loss)
        peaks[budget] = torch.accelerator.max_memory_allocated() - start_bytes, loss.item()
        engine.destroy()
    assert "Turning on chunked_loss" in inform.call_args.args[0]
    assert peaks[budget][0] < budget < peaks[None][0], peaks
    assert peaks[budget][1] == pytest.approx(peaks[None][1], rel=1e-5)


@pytest.mark.usefixtures("only_simulated")
@case(ranks=1, delayed=False)
def test_a_budget_counts_only_real_tokens():
    def turned_on(real):
        mask = (torch.arange(512, device=device()) < real).long().expand(3, -1)
        inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
        with mock.patch.object(truezero.log, "inform") as inform:
            engine.backward(engine(**inputs).loss)
        return [call.args[0].split()[-1] for call in inform.call_args_list if "Turning on" in call.args[0]]

    build = language_model(reentrant=False, vocab_size=4000, num_attention_heads=2)
    ids, budget = (
        text(0, 0, length=512, device=device())["input_ids"],
        torch.accelerator.memory_allocated() + (40 << 20),
    )
    engine = start(seeded(build), settings(memory_budget=budget, remove_padding=True))
    assert [turned_on(100), turned_on(400)] == [[], ["chunked_loss."]]


@pytest.mark.usefixtures("only_simulated")
@case(ranks=1, delayed=False)
def test_a_measured_peak_over_the_budget_turns_on_what_the_prediction_missed():
    build = language_model(reentrant=False, vocab_size=4000, num_attention_heads=2)
    inputs, predict = text(0, 0, length=512, device=device()), MicroBatch.nbytes
    budget, peaks = torch.accelerator.memory_allocated() + (40 << 20), []
    with mock.patch.object(MicroBatch, "nbytes", lambda *args: predict(*args) // 10):
        engine = start(seeded(build), settings(memory_budget=budget))
        for _ in range(5):
            torch.accelerator.reset_peak_memory_stats()
            engine.backward(engine(**inputs).loss)
            peaks.append(torch.accelerator.max_memory_allocated())
            engine.step()
    assert min(peaks[:2]) > budget > max(peaks[2:])
