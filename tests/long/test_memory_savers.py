"""chunked_loss and tiled_mlp give the gradients of one process, and never hold what they promise not to."""

import copy
import pickle
import weakref
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import truezero
from support.language import equals_one_process, language_model, lengths_seen, settings, text
from support.pool import pooled
from support.training import Stack, close, seeded, start, train
from truezero import torch_private
from truezero.config import load_settings
from truezero.errors import ConfigError
from truezero.features.memory.activation_size import MicroBatch
from truezero.utils import safe_get_full_grad

slow = pytest.mark.slow
BOTH = {"chunked_loss": 15, "tiled_mlp": 15}
LLAMA = language_model()


def with_lora(build=LLAMA, **options):
    lora = {"r": 2, "init_lora_weights": False, "target_modules": ["up_proj", "down_proj", "lm_head"]} | options
    return lambda: peft.get_peft_model(build(), peft.LoraConfig(**lora))


MODELS = {
    "tied": language_model(tie_word_embeddings=True, reentrant=False),
    "soft cap": language_model("gemma2", final_logit_softcapping=2.0, attn_logit_softcapping=None, reentrant=True),
    "lora on the head": with_lora(),
    "logit scale": language_model("cohere", logit_scale=0.3),
    "logits divided": language_model("granite", logits_scaling=4.0),
    "experts": language_model("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.5),
    "head saved whole": with_lora(target_modules=["q_proj"], modules_to_save=["lm_head"]),
}


def warnings_given():
    return mock.patch.object(truezero.log, "warn_once")


@pytest.mark.parametrize("stage", [3, pytest.param(1, marks=slow)])
@pytest.mark.parametrize("name", [*list(MODELS)[:3], *(pytest.param(name, marks=slow) for name in list(MODELS)[3:])])
@pooled
def test_equal_one_process_with_a_later_factor(name, stage):
    with warnings_given() as warn:
        equals_one_process(MODELS[name], settings(stage, 2, 0.5, **BOTH), loss=lambda m, given: 3 * m(**given).loss)
    assert not warn.called


@pytest.mark.parametrize("keyword", ["num_items_in_batch", "shift_labels", "ignore_index"])
@pooled
def test_the_keywords_of_the_loss_count(keyword):
    def loss(model, given):
        values = {"num_items_in_batch": 100, "shift_labels": given["input_ids"].flip(1), "ignore_index": 7}
        labels = {"labels": given["input_ids"]} if keyword == "ignore_index" else {}
        return model(**given | labels, **{keyword: values[keyword]}).loss

    with warnings_given() as warn:
        equals_one_process(LLAMA, settings(**BOTH), loss=loss, steps=1)
    assert not warn.called


@pooled
def test_no_operation_returns_all_logits_or_a_whole_intermediate():
    engine, shapes = start(seeded(LLAMA), settings(**BOTH)), set()
    engine(**text(0, 0, length=40))  # The proof has a plain pass.
    with torch_private.watching_results(lambda result: shapes.add(result.shape)):
        engine.backward(engine(**text(0, 0, length=40)).loss)
    rows = {width: max(shape[:-1].numel() for shape in shapes if shape[-1:] == (width,)) for width in (61, 48)}
    assert rows[61] <= 32 and rows[48] <= 32  # The weights have 32 rows, and the batch has 120 tokens.


@pooled
def test_inside_a_checkpoint_the_mlp_runs_twice_as_it_does_without_tiles():
    engine = start(seeded(language_model(reentrant=False)), settings(tiled_mlp=36))
    layer = engine.module.model.layers[0].mlp.up_proj
    layer.forward = mock.Mock(wraps=layer.forward)
    engine(**text(0, 0))  # The proof has passes of its own.
    layer.forward.reset_mock()
    engine.backward(engine(**text(0, 0)).loss)
    assert [call.args[0].shape[1] for call in layer.forward.call_args_list] == [12] * 4


@pooled
def test_a_hook_on_a_weight_sees_its_whole_gradient_once():
    def build():
        model = LLAMA()
        for weight in (model.lm_head.weight, model.model.layers[0].mlp.up_proj.weight):
            weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01) / 2)
        return model

    engine, plain = start(seeded(build), settings(**BOTH)), seeded(build)
    engine.backward(engine(**text(0, 0)).loss)
    plain(**text(0, 0)).loss.backward()
    close([safe_get_full_grad(param) for param in engine.parameters()], [param.grad for param in plain.parameters()])


@pytest.mark.parametrize("hooked", [False, pytest.param(True, marks=slow)])
@pooled
def test_backward_uses_the_dropout_masks_of_forward(hooked):
    """With other masks, the gradient would not be the slope of the loss."""
    engine = start(seeded(with_lora(language_model(reentrant=False), lora_dropout=0.5)), settings(0, **BOTH))
    mlp = engine.module.base_model.model.model.layers[0].mlp
    if hooked:
        lengths_seen(mlp.up_proj)

    def loss():
        torch.manual_seed(5)
        return engine(**text(0, 0)).loss

    engine.backward(loss())
    for weight in (mlp.up_proj.lora_A.default.weight, engine.module.base_model.model.lm_head.lora_A.default.weight):
        gradient, losses = safe_get_full_grad(weight), []
        for distance in (1e-2, -2e-2, 1e-2):
            weight.data.add_(distance * gradient / gradient.norm())
            losses.append(loss().item())
        assert (losses[0] - losses[1]) / 2e-2 == pytest.approx(gradient.norm().item(), rel=0.02)


@pytest.mark.parametrize("precision", [pytest.param("bf16", marks=slow), "fp16"])
@pooled
def test_many_tiles_round_no_more_than_one(precision):
    def errors(**ours):
        engine = start(seeded(LLAMA), settings(2, precision=precision, **ours))
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        pairs = zip(engine.parameters(), plain.parameters(), strict=True)
        return torch.stack([(safe_get_full_grad(got) - want.grad).norm() / want.grad.norm() for got, want in pairs])

    ids, plain = text(0, 0, length=100)["input_ids"], seeded(LLAMA)
    plain(input_ids=ids, labels=ids).loss.backward()
    assert (errors(chunked_loss=3, tiled_mlp=3) < 1.3 * errors()).all()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return 2 * values

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


READERS = {
    "operation": lambda logits: logits.logsumexp(-1).square().mean(),
    "custom function": lambda logits: Doubled.apply(logits).square().mean(),
    "in place": lambda logits: (logits.mul_(2), logits.square().mean())[1],
    "logged first": lambda logits: (torch.no_grad()(torch.sum)(logits), logits.square().mean())[1],
}


@pytest.mark.parametrize("reader", READERS)
@pooled
def test_logits_that_are_read_have_their_gradient(reader):
    def loss(model, given):
        output = model(**given)
        return output.loss + 0.1 * READERS[reader](output.logits)

    equals_one_process(MODELS["soft cap"], settings(**BOTH), loss=loss, steps=1)


@pytest.mark.parametrize("stage", [2, 3])
@pooled
def test_one_rank_reads_the_logits_of_before_the_step(stage):
    engine = start(seeded(LLAMA), settings(stage, **BOTH))
    output = engine(**text(0, 0))
    engine.backward(output.loss)
    engine.step()
    if dist.get_rank() == 0:
        want = seeded(LLAMA)(**text(0, 0)).logits
        close(pickle.loads(pickle.dumps(output.logits.detach())), want.detach())
        assert output["logits"].argmax(-1).tolist() == want.argmax(-1).tolist()


@pooled
def test_logits_are_those_of_the_adapters_that_were_on():
    engine = start(seeded(with_lora()), settings(**BOTH))
    with torch.no_grad():
        with engine.module.disable_adapter():
            logits = engine(**text(0, 0)).logits
        close(logits.clone(), seeded(LLAMA)(**text(0, 0)).logits)


@pytest.mark.parametrize("hooked", [False, pytest.param(True, marks=slow)])
@pooled
def test_backward_uses_the_adapters_of_its_forward(hooked):
    def loss(model, given):
        adapted = getattr(model, "module", model)
        with adapted.disable_adapter():
            without = model(inputs_embeds=adapted.get_input_embeddings()(given["input_ids"]), labels=given["labels"])
        return without.loss + model(**given).loss

    def build():
        model = with_lora()()
        model.get_input_embeddings().requires_grad_()
        if hooked:
            lengths_seen(model.base_model.model.model.layers[0].mlp.up_proj)
        return model

    equals_one_process(build, settings(**BOTH), loss=loss, steps=1)


@pooled
def test_a_budget_that_begins_to_tile_leaves_the_recomputation_of_an_earlier_pass_alone():
    def loss(model, given):
        with mock.patch.object(MicroBatch, "nbytes", return_value=-(1 << 60)):
            fitting = model(**given).loss
        return fitting + model(**given).loss

    with mock.patch.object(truezero.log, "inform") as inform:
        equals_one_process(
            language_model(reentrant=False), settings(memory_budget="2MB"), loss=loss, length=100, steps=1
        )
    assert any("tiled_mlp" in call.args[0] for call in inform.call_args_list)


def with_z_loss():
    usual = (model := LLAMA()).loss_function
    model.loss_function = lambda logits, *args, **rest: (
        usual(logits, *args, **rest) + logits.logsumexp(-1).square().mean()
    )
    return model


def with_centred_logits():
    model = LLAMA()
    model.lm_head.register_forward_hook(lambda module, args, logits: logits - logits.mean(1, keepdim=True))
    return model


@pytest.mark.parametrize("build", [with_z_loss, with_centred_logits])
@pooled
def test_a_model_that_does_something_else_falls_back_with_a_warning(build):
    with warnings_given() as warn:
        equals_one_process(build, settings(**BOTH), steps=1)
    assert "chunked_loss cannot help" in warn.call_args.args[0]


def weighted_loss(logits, labels, vocab_size, num_items_in_batch=None, shift_labels=None, **rest):
    """Chunks would each divide by their number of labels, and not by the sum of the weights."""
    targets = nn.functional.pad(labels[:, 1:], (0, 1), value=-100) if shift_labels is None else shift_labels
    how = "mean" if num_items_in_batch is None else "sum"
    weights = 1 + 4.0 * (torch.arange(vocab_size) % 7 == 1)
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), weights, reduction=how)
    return loss / (num_items_in_batch or 1)


@pytest.mark.parametrize("ours", [BOTH, pytest.param({"sequence_parallel": 2}, marks=slow)])
@pooled
def test_a_loss_function_that_is_set_later_gets_whole_logits(ours):
    def checked(logits, *args, **rest):
        assert type(logits) is torch.Tensor
        return weighted_loss(logits, *args, **rest)

    def loss(model, given):
        first = model(**given).loss
        usual, getattr(model, "module", model).loss_function = model.loss_function, checked
        second = model(**given).loss
        getattr(model, "module", model).loss_function = usual
        return first + second

    with warnings_given() as warn:
        equals_one_process(LLAMA, settings(**ours), loss=loss, steps=1)
    (told,) = (call.args[0] for call in warn.call_args_list)
    assert "not transformers' own causal loss" in told and "holds the whole logits: 0.0 MB" in told


@pooled
def test_a_patch_of_transformers_own_loss_gets_whole_logits():
    def patch(source, target, *args, **rest):
        return weighted_loss(source[None], None, 61, *args[:1], shift_labels=target[None])

    with mock.patch.object(transformers.loss.loss_utils, "fixed_cross_entropy", patch):
        equals_one_process(LLAMA, settings(**BOTH), steps=1)


@pooled
def test_a_loss_function_that_is_declared_tokenwise_is_chunked():
    @truezero.tokenwise
    def declared(logits, *args, **rest):
        lengths.append(logits.shape[1])
        return weighted_loss(logits, *args, **rest)

    def loss(model, given):
        getattr(model, "module", model).loss_function = declared
        return model(**given, num_items_in_batch=50).loss

    lengths = []
    equals_one_process(LLAMA, settings(**BOTH), loss=loss, steps=1)
    assert lengths[:5] == [5, 5, 5, 5, 4]


@pytest.mark.parametrize("ours", [BOTH, pytest.param({"sequence_parallel": 2}, marks=slow)])
@pooled
def test_a_hook_on_the_logits_changes_their_whole_gradient(ours):
    def loss(model, given):
        output = model(**given)
        output.logits.register_hook(lambda gradient: (gradient * torch.linspace(0, 2, 24)[:, None]).relu())
        return output.loss + 0.1 * output.logits.square().mean()

    equals_one_process(MODELS["soft cap"], settings(**ours), loss=loss, steps=1)


@pytest.mark.parametrize("how", ["retain_grad", "retain_grad before the cap", "autograd.grad"])
@pooled
def test_the_logits_gradient_can_be_read(how):
    def gradient(model):
        seen = []
        model.lm_head.register_forward_hook(lambda module, args, logits: seen.append(logits))
        output = model(**text(0, 0))
        logits = seen[0] if "before" in how else output.logits
        if how == "autograd.grad":
            return torch.autograd.grad(output.loss, logits)[0]
        logits.retain_grad()
        output.loss.backward()
        return logits.grad

    close(gradient(start(seeded(MODELS["soft cap"]), settings(**BOTH))), gradient(seeded(MODELS["soft cap"])))


@pooled
def test_a_loss_that_the_script_keeps_holds_neither_hidden_states_nor_a_copy_of_the_head():
    engine = start(seeded(LLAMA), settings(**BOTH))
    output = engine(**text(0, 0))
    loss, hidden, head = output.loss, weakref.ref(output.logits.hidden), weakref.ref(output.logits.tiles)
    del output
    assert head() is None
    engine.backward(loss)
    assert hidden() is None


class ShiftingMLP(nn.Linear):
    def forward(self, x):
        return super().forward(x + x.roll(1, 1))


@pooled
def test_an_mlp_that_mixes_tokens_is_not_tiled():
    def build():
        model = LLAMA()
        model.model.layers[1].mlp = ShiftingMLP(32, 32)
        return model

    equals_one_process(build, settings(**BOTH), steps=1)


@pooled
def test_copies_and_destroyed_engines_have_the_plain_methods():
    engine = start(model := seeded(LLAMA), settings(2, **BOTH))
    twin = copy.deepcopy(model)
    assert type(twin(**text(0, 0)).logits) is torch.Tensor and twin.lm_head.forward.__self__ is twin.lm_head
    engine.destroy()
    assert type(model(**text(0, 0)).logits) is torch.Tensor


@slow
@pytest.mark.parametrize("name", ["tied", "lora on the head"])
@pooled
def test_compiled_and_audited(name, tmp_path):
    config = settings(**BOTH) | {"audit": {"output": str(tmp_path / "audit.json")}}
    engine = equals_one_process(MODELS[name], config, prepare=lambda engine: engine.compile("aot_eager"), steps=3)
    assert all(region.compiled for region in engine._regions)
    train(engine, range(1), lambda model, rank, step: model(**text(rank, step, length=30)).loss)


@pytest.mark.parametrize("key", ["chunked_loss", "tiled_mlp", "sequence_parallel"])
@pooled
def test_another_kind_of_model_is_refused_by_name(key):
    with pytest.raises(ConfigError, match=f"{key} needs a decoder-only transformers model, and Stack"):
        start(Stack(), settings(**{key: 2}))


@pytest.mark.parametrize(
    ("given", "read"), [(True, True), ("true", True), (1, 1), ("512", 512), (4e3, 4000), (0, False)]
)
def test_a_size_is_a_switch_or_a_number(given, read):
    found = load_settings({"truezero": {"chunked_loss": given}}).truezero.chunked_loss
    assert (found, type(found)) == (read, type(read))


@pytest.mark.parametrize("given", [-1, 2.5, "many", [4]])
def test_any_other_size_is_refused(given):
    with pytest.raises(ConfigError, match=r"tiled_mlp.*true, false or a number of tokens"):
        load_settings({"truezero": {"tiled_mlp": given}})
