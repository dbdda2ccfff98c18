"""balance_tokens gives the numbers of one process, whether rows move or must stay."""

import contextlib
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist

import truezero
from support.balance import BALANCED, balance_parity, lopsided, tokens_computed, usual_loss
from support.language import language_model, settings
from support.padded import padded
from support.pool import pooled
from support.training import close, same_weights, seeded, sgd, start, train, trainable
from truezero.core.runtime import runtime
from truezero.errors import UsageError
from truezero.transforms.base.transform import is_proving

slow = pytest.mark.slow
LLAMA = language_model(tie_word_embeddings=True)
MOVED = [True, True], ""
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
MODELS = {
    "checkpointed": language_model(reentrant=False),
    "reentrant": language_model(reentrant=True),
    "gpt2": language_model("gpt2", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0),
    "sliding window": language_model("mistral", sliding_window=5),
    "auxiliary loss": language_model(
        "qwen3_moe",
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=12,
        output_router_logits=True,
        router_aux_loss_coef=1.0,
    ),
}
SCALED_ROPE = {
    "dynamic": language_model(
        rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}, max_position_embeddings=16
    ),
    "long": language_model(
        "phi3",
        rope_parameters=LONG_ROPE | {"factor": 4.0},
        original_max_position_embeddings=16,
        max_position_embeddings=64,
    ),
}


def with_lora():
    return peft.get_peft_model(LLAMA(), peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))


def stays(reason, *args, **kwargs):
    moves, lines = balance_parity(*args, **kwargs)
    assert moves and not any(moves) and reason in lines, (moves, lines)


@pooled(ranks=3)
@pytest.mark.parametrize("stage", [pytest.param(0, marks=slow), pytest.param(2, marks=slow), 3])
def test_rows_move_and_no_number_changes(stage):
    assert balance_parity(LLAMA, config=settings(stage, clip=0.5, **BALANCED)) == MOVED


@slow
@pooled(ranks=3)
@pytest.mark.parametrize("name", MODELS)
def test_kinds_of_models(name):
    assert balance_parity(MODELS[name], steps=1) == ([True], "")


@slow
@pooled(ranks=3)
def test_embeddings_get_their_gradient_back():
    def loss_of(model, rank, step):
        inputs = lopsided(model, rank, step)
        return model(inputs_embeds=model.get_input_embeddings()(inputs.pop("input_ids")) * (1 + rank), **inputs).loss

    assert balance_parity(LLAMA, loss_of)[0] == [True, True]


@pooled(ranks=3)
def test_rows_with_a_common_prompt_get_their_own_gradients_of_embeddings():
    def adversarial(model, rank, step):
        inputs = lopsided(model, rank, step)
        embeddings = model.get_input_embeddings()(inputs.pop("input_ids"))
        (gradient,) = torch.autograd.grad(model(inputs_embeds=embeddings, **inputs).loss, embeddings)
        return model(inputs_embeds=embeddings + gradient, **inputs).loss

    assert balance_parity(LLAMA, adversarial, config=settings(2, **BALANCED), steps=1)[0][0]


@slow
@pooled(ranks=3)
def test_rows_keep_their_position_ids():
    def loss_of(model, rank, step):
        inputs = lopsided(model, rank, step)
        return model(**inputs, position_ids=inputs["attention_mask"].cumsum(1) * (1 + rank)).loss

    assert balance_parity(LLAMA, loss_of) == MOVED


@slow
@pooled(ranks=3)
def test_a_prompt_that_several_ranks_have_is_computed_once():
    def loss_of(model, rank, step):
        return model(**padded([prompt * 5 + "XYZ"[rank] for prompt in "abc"], step)).loss

    counts = []
    balance_parity(LLAMA, loss_of, prepare=lambda engine: counts.append(tokens_computed(engine)), steps=1)
    assert counts == [[24]]


@slow
@pooled(ranks=3)
def test_a_reference_pass_with_the_adapters_off_moves_too():
    def loss_of(model, rank, step):
        loss = usual_loss(model, rank, step)
        with torch.no_grad(), model.disable_adapter():
            reference = usual_loss(model, rank, step)
        return (loss - reference + 1).square()

    assert balance_parity(with_lora, loss_of, steps=1) == MOVED


@slow
@pooled(ranks=3)
def test_a_tied_weight_is_reduced_once():
    def reduced(**keys):
        engine = start(seeded(LLAMA), settings(2, **keys))
        train(engine, range(2), usual_loss)
        with mock.patch.object(runtime.executor, "_reduce", wraps=runtime.executor._reduce) as reduce:
            train(engine, range(1), usual_loss)
        return sum(call.args[0].layout.numel for call in reduce.call_args_list)

    assert reduced(**BALANCED) == reduced()


# Rows that must stay.


@contextlib.contextmanager
def changed(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, before)


def query(model):
    return model.get_decoder().layers[0].self_attn.q_proj


@contextlib.contextmanager
def doubled_frequencies(model):
    frequencies = model.get_decoder().rotary_emb.inv_freq.data.mul_(2)
    yield
    frequencies.div_(2)


DIFFERENCES = {
    "adapter off": lambda model: changed(query(model), "_disable_adapters", True),
    "adapter's scale": lambda model: changed(query(model), "scaling", {"default": 9.0}),
    "buffer": doubled_frequencies,
    "forward": lambda model: changed(query(model).base_layer, "forward", lambda x: x),
    "hook": lambda model: query(model).register_forward_hook(lambda module, args, output: 2 * output),
    "declared hook": lambda model: query(model).register_forward_hook(truezero.tokenwise(lambda *call: 2 * call[2])),
}


@pooled(ranks=3)
@pytest.mark.parametrize(
    "what", [what if what == "adapter off" else pytest.param(what, marks=slow) for what in DIFFERENCES]
)
def test_rows_stay_while_one_rank_differs(what):
    def loss_of(model, rank, step):
        with DIFFERENCES[what](model) if (rank, step) == (1, 1) else contextlib.nullcontext():
            return usual_loss(model, rank, step)

    moves, lines = balance_parity(with_lora, loss_of, steps=3)
    assert moves == [True, False, True] and "balance_tokens moves no rows" in lines


@slow
@pooled(ranks=3)
def test_a_gradient_hook_sees_its_own_rank_s_gradient():
    def build():
        (model := language_model()()).get_input_embeddings().weight.register_hook(lambda grad: grad.relu())
        return model

    stays("gradient hook", build)


@slow
@pooled(ranks=3)
@pytest.mark.parametrize("kind", SCALED_ROPE)
def test_rows_stay_where_the_width_changes_the_rotary_embedding(kind):
    stays("dynamic RoPE", SCALED_ROPE[kind], steps=1)


@pooled(ranks=3)
def test_rows_stay_where_the_width_changes_padding_that_predicts_a_label():
    def loss_of(model, rank, step):
        inputs = lopsided(model, 2 if rank else 0, step)
        return model(**inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}).loss

    stays("depends on the batch's width", language_model(attention="eager"), loss_of, steps=1)


@slow
@pooled(ranks=3)
def test_hidden_states_stay_in_the_graph():
    def loss_of(model, rank, step):
        inputs = lopsided(model, rank, step)
        output = model(**inputs, output_hidden_states=True)
        return output.loss + (output.hidden_states[1].square().mean(2) * inputs["attention_mask"]).mean()

    stays("output_hidden_states", LLAMA, loss_of, steps=1)


@slow
@pooled(ranks=3)
def test_dropout_draws_as_without_the_key():
    def losses(**keys):
        engine = start(seeded(language_model(attention_dropout=0.3)), settings(remove_padding=True, **keys))
        torch.manual_seed(dist.get_rank())
        return train(engine, range(3), usual_loss)

    assert losses(balance_tokens=True) == losses()


@slow
@pooled(ranks=3)
def test_a_decoding_loop_gets_its_own_cache_under_fast():
    engine = start(seeded(language_model(use_cache=True)), settings(fast=True, memory_budget="4GB"))
    train(engine, range(1), usual_loss)
    prompts = padded(["abcdef", ".ghijk", "..lmno"] if dist.get_rank() == 0 else ["pq", ".r"])
    with torch.no_grad():
        cache = engine(prompts["input_ids"], prompts["attention_mask"]).past_key_values
    assert cache.layers[0].keys.shape[::2] == prompts["input_ids"].shape


def by_width(hidden, module):
    return hidden * hidden.shape[1] ** 0.1


def by_other_rows(hidden, module):
    return hidden - hidden.mean(0)


def remembering(hidden, module):
    module.rows = len(hidden)
    return hidden


@slow
@pooled(ranks=3)
@pytest.mark.parametrize("change", [by_width, by_other_rows, remembering])
def test_the_proof_finds_a_decoder_that_depends_on_its_batch(change):
    def build():
        norm = (model := LLAMA()).model.norm
        norm.forward = lambda hidden: change(type(norm).forward(norm, hidden), norm)
        return model

    stays("balance_tokens would change", build, config=settings(**BALANCED), steps=1)


# Ranks on different paths.


def follows_one_process(run, build=LLAMA, stage=2):
    """`run(model, rank, backward)` is one step's work. Returns the counts of this rank's tokens."""
    model, plain, ranks = seeded(build), seeded(build), dist.get_world_size()
    engine, optimizer = start(model, settings(stage, **BALANCED)), sgd(plain)
    counts = tokens_computed(engine)
    for _ in range(2):
        got = run(engine, dist.get_rank(), engine.backward)
        engine.step()
        want = [run(plain, rank, lambda loss, **options: (loss / ranks).backward(**options)) for rank in range(ranks)]
        optimizer.step()
        optimizer.zero_grad()
        close(got, want[dist.get_rank()])
    same_weights(model, plain)
    assert dist.get_rank() or min(counts) < 69
    return counts


def loss_number(model, rank, number=0):
    return model(**lopsided(model, rank, 0, number)).loss


def skipping(skipper):
    def run(model, rank, backward):
        loss = loss_number(model, rank)
        if rank != skipper:
            backward(loss)

    return run


def two_for_one_loss(model, rank, backward):
    backward(loss_number(model, rank) * loss_number(model, rank, 1))


def in_other_orders(model, rank, backward):
    for loss in [loss_number(model, rank), loss_number(model, rank, 1)][:: 1 if rank else -1]:
        backward(loss)


def other_counts(model, rank, backward):
    for number in range(3 - rank):
        backward(loss_number(model, rank, number))


def evaluating_alone(model, rank, backward):
    loss = loss_number(model, rank)
    with torch.no_grad():
        losses = [loss_number(model, rank, number) for number in range(2 * (rank == 1))]
    backward(loss)
    return losses


def backward_twice(model, rank, backward):
    backward(loss := loss_number(model, rank), retain_graph=True)
    if rank != 1:
        backward(2 * loss)


def asking_for_gradients(model, rank, backward):
    loss = loss_number(model, rank)
    found = torch.autograd.grad(loss, trainable(model), retain_graph=True) if rank == 1 else ()
    backward(loss)
    return found


def with_a_gradient_penalty(model, rank, backward):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        loss = loss_number(model, rank)
        backward(loss + torch.autograd.grad(loss, model.model.norm.weight, create_graph=True)[0].square().sum())


def with_a_bad_row(model, rank, backward):
    inputs = lopsided(model, rank, 0)
    inputs["input_ids"][:, 4] += 1000 * (rank == 0)
    with pytest.raises(IndexError) if rank == 0 else contextlib.nullcontext():
        backward(model(**inputs).loss)
    backward(loss_number(model, rank))


PATHS = {
    "the sender skips backward": skipping(0),
    "a host skips backward": skipping(1),
    **{run.__name__: run for run in (two_for_one_loss, in_other_orders, other_counts, evaluating_alone)},
    **{run.__name__: run for run in (backward_twice, asking_for_gradients, with_a_gradient_penalty, with_a_bad_row)},
}
QUICK = {"a host skips backward"}


@pooled(ranks=3)
@pytest.mark.parametrize(
    ("path", "stage"),
    [pytest.param(path, 2 + at % 2, marks=() if path in QUICK else slow) for at, path in enumerate(PATHS)],
)
def test_ranks_on_different_paths(path, stage):
    follows_one_process(PATHS[path], stage=stage)


@slow
@pooled(ranks=3)
def test_a_nan_that_its_rank_skips_reaches_no_gradient():
    def run(model, rank, backward):
        inputs = lopsided(model, rank, 0)
        embeddings = torch.randn(*inputs.pop("input_ids").shape, 32, generator=torch.Generator().manual_seed(rank))
        if (loss := model(inputs_embeds=embeddings * (1 if rank else torch.nan), **inputs).loss).isfinite():
            backward(loss)

    model, plain = seeded(LLAMA), seeded(LLAMA)
    engine = start(model, settings(2, remove_padding=True, balance_tokens=True))
    counts = tokens_computed(engine)
    run(engine, dist.get_rank(), engine.backward)
    engine.step()
    for rank in range(3):
        run(plain, rank, lambda loss: (loss / 3).backward())
    sgd(plain).step()
    same_weights(model, plain)
    assert len(counts) == (2 if dist.get_rank() else 1)


@slow
@pooled(ranks=3)
def test_a_repeated_pass_has_the_adapters_and_hooks_of_the_first():
    def run(model, rank, backward):
        loss = loss_number(model, rank)
        with DIFFERENCES["adapter's scale"](model), DIFFERENCES["hook"](model):
            if rank != 1:
                backward(loss)

    follows_one_process(run, with_lora)


@slow
@pooled(ranks=3)
def test_a_pass_is_not_repeated_with_newer_weights():
    engine = start(seeded(LLAMA), settings(**BALANCED))
    late = usual_loss(engine, dist.get_rank(), 1)
    train(engine, range(1), usual_loss)
    if dist.get_rank() == 0:
        with pytest.raises((UsageError, RuntimeError), match="modified"):
            engine.backward(late)


@slow
@pooled(ranks=3)
def test_ranks_that_scale_their_losses_differently():
    model, plain = seeded(LLAMA), seeded(LLAMA)
    engine = start(model, settings(2, accumulation=2, **BALANCED))
    for step in range(2):
        loss = usual_loss(engine, dist.get_rank(), step)
        loss.backward() if dist.get_rank() == 1 else engine.backward(loss)
        engine.step()
        for rank in range(3):
            (usual_loss(plain, rank, step) / 6).backward()
    sgd(plain).step()
    same_weights(model, plain)


@slow
@pooled(ranks=3)
def test_the_other_ranks_learn_that_a_host_s_backward_has_failed():
    def fail(gradient):
        raise MemoryError

    engine = start(seeded(LLAMA), settings(2, **BALANCED))
    train(engine, range(1), usual_loss)
    norm = engine.module.model.norm

    def forward(hidden):
        result = type(norm).forward(norm, hidden)
        if dist.get_rank() == 1 and not is_proving():
            result.register_hook(fail)
        return result

    norm.forward = forward
    with pytest.raises(MemoryError if dist.get_rank() == 1 else UsageError):
        engine.backward(usual_loss(engine, dist.get_rank(), 0))
