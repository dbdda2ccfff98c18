"""A transform that would change the model's numbers is found on the real batch, and the proof leaves no trace."""

import contextlib
import json
from unittest import mock

import bitsandbytes
import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn

import truezero
from support.language import equals_one_process, language_model, settings, text
from support.pool import pooled
from support.training import close, seeded, start, train
from truezero.errors import AuditError
from truezero.transforms import chunked_loss
from truezero.transforms.base import proof, proof_batch
from truezero.transforms.base.transform import is_proving
from truezero.transforms.chunks_and_tiles import ChunksAndTiles
from truezero.utils import safe_get_full_grad

slow = pytest.mark.slow
LLAMA = language_model(num_hidden_layers=3, reentrant=False)
TRANSFORMS = {"tiled_mlp": {"tiled_mlp": 30}, "sequence_parallel": {"sequence_parallel": 2}}


class FarMLP(nn.Module):
    """Adds the token sixteen places back, which the probe's few tokens cannot show."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def far(self, x):
        return nn.functional.pad(x, (0, 0, 16, 0))[:, : x.shape[1]]

    def forward(self, x):
        return self.inner(x + self.far(x))


class FarOnceTrained(FarMLP):
    """At first only a weight's gradient depends on other tokens."""

    def __init__(self, inner):
        super().__init__(inner)
        self.weight = nn.Parameter(torch.zeros(32))

    def forward(self, x):
        return self.inner(x + self.weight * self.far(x))


class FarAndRandom(FarMLP):
    def forward(self, x):
        return super().forward(x) + 0 * nn.functional.dropout(x, 0.5, self.training)


class WithPenalty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, result, penalty):
        return result.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


class Penalised(FarMLP):
    """Its backward adds the gradient of a small balance loss, as DeepSeek's routers do."""

    def forward(self, x):
        result = self.inner(x)
        return WithPenalty.apply(result, 1e-3 * result.mean(1).square().sum()) if self.training else result


class PenalisedWeights(FarMLP):
    def forward(self, x):
        return WithPenalty.apply(self.inner(x), self.inner(x.detach()).mean(1).square().sum())


def with_mlp(kind, build=LLAMA):
    model = build()
    model.model.layers[1].mlp = kind(model.model.layers[1].mlp)
    return model


@contextlib.contextmanager
def warnings_given():
    with mock.patch.object(truezero.log, "warn_once", lambda message, **_: told.append(message)):
        told = []
        yield told


def gradients_equal_the_plain_ones(build, config, batch, tolerance=2e-5):
    """Both ranks pass the same batch. An added gradient ignores the loss's factor, so no step is taken."""
    engine, plain = start(seeded(build), config), seeded(build)
    engine.backward(engine(**batch).loss)
    plain(**batch).loss.backward()
    close([safe_get_full_grad(p) for p in engine.parameters()], [p.grad for p in plain.parameters()], tolerance)


@pytest.mark.parametrize("setting", TRANSFORMS)
@pytest.mark.parametrize(
    "kind",
    [FarMLP, Penalised, *(pytest.param(each, marks=slow) for each in (FarOnceTrained, FarAndRandom, PenalisedWeights))],
)
@pooled
def test_a_block_that_would_differ_is_named_and_runs_the_plain_way(kind, setting):
    with warnings_given() as told:
        gradients_equal_the_plain_ones(lambda: with_mlp(kind), settings(**TRANSFORMS[setting]), text(0, 0))
    assert [line.partition(":")[0] for line in told] == [f"{setting} would change the numbers of model.layers.1"]
    assert "So that module will run the plain way" in told[0]


@slow
@pooled
def test_of_two_transforms_only_the_one_at_fault_is_turned_off():
    class Last(FarMLP):
        def forward(self, x):  # A slice has 12 tokens, and a tile 3.
            return self.inner(x) * (2 if 2 < x.shape[1] < 5 else 1)

    with warnings_given() as told:
        gradients_equal_the_plain_ones(lambda: with_mlp(Last), settings(sequence_parallel=2, tiled_mlp=9), text(0, 0))
    assert [line.split()[0] for line in told] == ["tiled_mlp"]


@pooled
def test_a_group_agrees_on_the_fault_when_only_one_rank_has_tiles():
    with mock.patch.object(ChunksAndTiles, "turn_on", autospec=True, side_effect=ChunksAndTiles.turn_on) as turn_on:

        def tile_alone(engine):
            if dist.get_rank() == 0:
                tiles = turn_on.call_args.args[0]
                tiles.turn_on(tiles.policy._replace(tiled_mlp=9))

        equals_one_process(lambda: with_mlp(FarMLP), settings(2, sequence_parallel=2), prepare=tile_alone, steps=1)


@pooled
def test_a_refusal_between_forward_and_backward_leaves_the_recomputation_as_it_was():
    def short_then_long(model, given):
        return model(**{name: each[:, 15:] for name, each in given.items()}).loss + model(**given).loss

    class Far(FarMLP):
        def far(self, x):
            return super().far(x) if x.shape[1] > 16 else 0

    equals_one_process(lambda: with_mlp(Far), settings(tiled_mlp=15), loss=short_then_long, length=30, steps=1)


@pooled
def test_outputs_are_compared_on_the_whole_row_if_gradients_fit_only_for_a_part():
    with mock.patch.multiple(proof_batch, _FEWEST_TOKENS=8, _SPARE_BYTES=0):
        batch = {name: each[:1] for name, each in text(0, 0).items()}
        gradients_equal_the_plain_ones(lambda: with_mlp(FarMLP), settings(tiled_mlp=6), batch)


@pooled
def test_a_transformed_pass_that_runs_out_of_memory_is_repeated_on_less():
    class Hungry(FarMLP):
        def forward(self, x):
            if is_proving() and x.shape[:2] == (3, 10):
                raise torch.OutOfMemoryError
            return self.inner(x)

    with mock.patch.object(proof_batch, "_FEWEST_TOKENS", 8), warnings_given() as told:
        start(seeded(lambda: with_mlp(Hungry)), settings(tiled_mlp=30))(**text(0, 0))
    assert not told


class Repacking(nn.Module):
    """Reorders its quantised weight in its first call, as the kernels of GPTQ and AWQ do."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-9, 9, (48, 32), dtype=torch.int8))
        self.is_repacked = False

    def forward(self, x):
        if not self.is_repacked:
            self.codes.data, self.is_repacked = self.codes.roll(1, 0), True
        return x @ self.codes.roll(-1, 0).T.to(x.dtype) / 50


@pooled
def test_a_quantised_layer_repacks_its_weight_only_once():
    def build():
        model = LLAMA()
        model.model.layers[0].mlp.up_proj = Repacking()
        return model

    gradients_equal_the_plain_ones(build, settings(tiled_mlp=30), text(0, 0))


@pooled
def test_a_much_longer_batch_is_proved_again_by_one_rank_alone():
    def loss(model, given):
        short = {name: each[:, 15:] for name, each in given.items()}
        has_long_batch = bool(given["labels"][0, 16] == -100)
        return model(**short).loss + (model(**given).loss if has_long_batch else 0)

    build = language_model(num_hidden_layers=3)
    with warnings_given() as told:
        equals_one_process(lambda: with_mlp(FarMLP, build), settings(tiled_mlp=15), loss=loss, length=30, steps=1)
    assert len(set(told)) == 1 and "model.layers.1" in told[0]  # Rank 0 has learned of it at the update.


@pooled
def test_a_group_goes_on_after_one_rank_has_proved_its_tiles_while_generating():
    def generate_and_evaluate(engine):
        if dist.get_rank() == 0:
            engine.module.generate(text(0, 0, length=60)["input_ids"], max_new_tokens=2, use_cache=True)
        with torch.no_grad():
            engine(**text(0, 0, length=16))  # Too short for tiles.
            engine(**text(0, 0))

    equals_one_process(LLAMA, settings(2, sequence_parallel=2, tiled_mlp=60), prepare=generate_and_evaluate, steps=1)


@pytest.mark.parametrize("setting", ["tiled_mlp", "chunked_loss"])
@pooled
def test_one_rank_of_a_group_can_turn_a_transform_on_as_its_budget_would(setting):
    def build():
        model = LLAMA()
        model.lm_head = nn.Sequential(model.lm_head)  # A plain linear head needs no proof.
        return model

    def turn_on_alone(engine):
        engine(**text(0, 0))
        if dist.get_rank() == 0:
            tiles = turn_on.call_args.args[0]
            tiles.turn_on(tiles.policy._replace(**{setting: 9}))

    with (
        mock.patch.object(ChunksAndTiles, "turn_on", autospec=True, side_effect=ChunksAndTiles.turn_on) as turn_on,
        mock.patch.object(chunked_loss, "_LOGITS_IN_A_PROOF", 4 * 61),
    ):
        equals_one_process(build, settings(2, sequence_parallel=2), prepare=turn_on_alone, steps=1)


@pytest.mark.parametrize("setting", TRANSFORMS)
@pooled
def test_an_int8_layer_keeps_its_scales_through_the_trial_runs(setting):
    def build():
        model = LLAMA()
        layer = bitsandbytes.nn.Linear8bitLt(32, 48, bias=False, has_fp16_weights=False)
        model.model.layers[0].mlp.up_proj = layer.to("cpu")  # This quantises it.
        return model

    engine = start(seeded(build), settings(**TRANSFORMS[setting]))
    close(engine(**text(0, 0)).loss, seeded(build)(**text(0, 0)).loss)


@pooled
def test_a_forward_that_is_replaced_later_is_proved_again():
    engine, plain = start(seeded(LLAMA), settings(tiled_mlp=30)), seeded(LLAMA)
    engine(**text(0, 0))
    for model in (engine, plain):
        layer = model.model.layers[1].mlp.up_proj
        layer.forward = lambda x, inner=layer.forward: inner(x + x.roll(1, 1))
    close(engine(**text(0, 0)).loss, plain(**text(0, 0)).loss)


@pooled
def test_a_head_that_mixes_far_tokens_is_not_chunked():
    def build():
        model = LLAMA()
        model.lm_head = FarMLP(model.lm_head)
        return model

    with warnings_given() as told:
        equals_one_process(build, settings(chunked_loss=9), steps=1)
    assert told[0].startswith("chunked_loss would change the numbers of lm_head: its output is")


@slow
@pooled
def test_a_part_of_a_padded_batch_is_proved_if_all_would_not_fit():
    def build():
        model = with_mlp(FarMLP)
        attention = model.model.layers[0].self_attn
        attention.forward = lambda inner=attention.forward, **given: (
            record(tuple(given["hidden_states"].shape[:2])),
            inner(**given),
        )[1]
        return model

    batch, record = text(0, 0, "left padded", length=40), mock.Mock()
    batch = {name: each[[2, 1]] for name, each in batch.items()}
    with mock.patch.multiple(proof_batch, _FEWEST_TOKENS=30, _SPARE_BYTES=0), warnings_given() as told:
        gradients_equal_the_plain_ones(build, settings(tiled_mlp=20), batch)
    assert mock.call((1, 30)) in record.call_args_list and "model.layers.1" in told[0]


class Counting(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.calls, self.lengths = inner, 0, []
        self.register_buffer("tokens", torch.zeros(()))

    def forward(self, hidden_states, **rest):
        self.calls += 1
        self.lengths.append(hidden_states.shape[1])
        self.tokens += hidden_states.shape[1]
        return self.inner(hidden_states, **rest)


@pytest.mark.parametrize("stage", [3, pytest.param(1, marks=slow)])
@pooled
def test_a_run_with_dropout_and_hooks_is_the_same_with_and_without_the_proof(stage):
    def run():
        lora = peft.LoraConfig(r=2, lora_dropout=0.3, init_lora_weights=False, target_modules=["up_proj", "lm_head"])
        model = seeded(lambda: peft.get_peft_model(language_model(attention_dropout=0.3)(), lora))
        block, events = model.get_decoder().layers[0], []
        block.self_attn = Counting(block.self_attn)
        engine = start(model, settings(stage, 2, chunked_loss=15, tiled_mlp=15))
        block.register_forward_hook(lambda *_: events.append("forward"))
        block.mlp.up_proj.lora_A.default.weight.register_hook(lambda gradient: events.append("gradient"))
        torch.manual_seed(dist.get_rank())
        losses = train(
            engine, range(4), lambda model, rank, step: model(**text(rank, step, length=12 + 12 * step)).loss
        )
        counted = block.self_attn.calls, block.self_attn.lengths, block.self_attn.tokens.item()
        return losses, events, counted, torch.rand(1).item()

    with mock.patch.object(proof.Proof, "check"):
        without = run()
    with warnings_given() as told:
        assert run() == without
    assert not told


@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        (FarMLP, "bf16"),
        pytest.param(Penalised, "bf16", marks=slow),
        pytest.param(FarMLP, "fp16", marks=slow),
        (Penalised, "fp16"),
    ],
)
@pooled
def test_in_16_bits_rounding_and_rerouting_are_told_from_a_fault(kind, precision):
    sizes = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": [1]}
    model = seeded(lambda: with_mlp(kind, language_model("qwen3_moe", num_hidden_layers=4, **sizes)))
    engine = start(model, settings(precision=precision, sequence_parallel=2, tiled_mlp=30))
    with warnings_given() as told:
        engine(**text(0, 0, length=64))
    assert told and all("numbers of model.layers.1: " in line and "So that module will" in line for line in told)


@slow
@pytest.mark.parametrize("is_first", [True, False])
@pooled
def test_a_batch_that_the_model_refuses_does_not_turn_a_transform_off(is_first):
    engine = start(seeded(LLAMA), settings(tiled_mlp=30))
    if not is_first:
        engine(**text(0, 0))
    with pytest.raises(IndexError):
        engine(input_ids=text(0, 0, length=60)["input_ids"] + 100)
    with torch_shapes() as shapes:
        engine(**text(0, 0))
        shapes.clear()
        engine(**text(0, 0))
    assert (3, 10, 48) in shapes and (3, 24, 48) not in shapes


@contextlib.contextmanager
def torch_shapes():
    shapes = set()
    with truezero.torch_private.watching_results(lambda result: shapes.add(tuple(result.shape))):
        yield shapes


def audited(tmp_path, **ours):
    return settings(accumulation=2, **ours) | {"audit": {"output": str(tmp_path / "audit.json"), "first_steps": 2}}


@slow
@pooled
def test_each_audited_step_repeats_the_proof_and_sees_nothing_of_its_passes(tmp_path):
    equals_one_process(LLAMA, audited(tmp_path, tiled_mlp=30), steps=2)
    dist.barrier()
    steps = json.loads((tmp_path / "audit.json").read_text())["steps"]
    assert [(step["checks"]["splitting"]["result"], step["findings"]) for step in steps] == [("ok", [])] * 2


@pooled
def test_the_audit_stops_at_a_layer_that_has_begun_to_mix_tokens(tmp_path):
    class Gated(FarMLP):
        share = 0.0

        def forward(self, x):
            return self.inner(x + self.share * self.far(x))

    def loss(model, rank, step):
        model.model.layers[1].mlp.share = float(step > 1)
        return model(**text(rank, step)).loss

    engine = start(seeded(lambda: with_mlp(Gated)), audited(tmp_path, tiled_mlp=30))
    with pytest.raises(AuditError, match=r"splitting: step 2, all ranks, module model\.layers\.1"):
        train(engine, range(4), loss)
