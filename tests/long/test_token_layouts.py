"""What any token layout gets from the decoder's links, tried with slices and with a layout of this file's own."""

import dataclasses
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from support.language import equals_one_process, language_model, lengths_seen, settings, text
from support.pool import pooled
from support.training import close, seeded, start
from truezero.errors import UsageError
from truezero.transforms import apply
from truezero.transforms.layout.decoder import LayoutDecoder
from truezero.transforms.layout.token_layout import TokenLayout

slow = pytest.mark.slow
LLAMA = language_model(tie_word_embeddings=True)
SPLIT = settings(sequence_parallel=2)


@dataclasses.dataclass(frozen=True, eq=False)
class WithoutPadding(TokenLayout):
    """The real tokens in one row. Attention runs on the padded rows."""

    setting = "without_padding"
    real: torch.Tensor

    shape = property(lambda self: tuple(self.real.shape))
    local_shape = property(lambda self: (1, int(self.real.sum())))

    def select(self, whole, dim):
        whole = whole.movedim(dim, 1)
        return whole.expand(len(self.real), *whole.shape[1:])[self.real][None].movedim(1, dim)

    def restore(self, local, dim, what):
        local = local.movedim(dim, 1)[0]
        return local.new_zeros(*self.shape, *local.shape[1:]).index_put((self.real,), local).movedim(1, dim)

    restore_backward = select

    def attend(self, attention, module, query, key, value, /, *args, **kwargs):
        padded = (self.restore(each, 2, "") for each in (query, key, value))
        return self.select(attention(module, *padded, *args, **kwargs)[0], 1), None


WITHOUT_PADDING = types.SimpleNamespace(
    setting=WithoutPadding.setting,
    applies=lambda rows, length: True,
    layout_for=lambda arguments, earlier, rows, length: WithoutPadding(arguments["attention_mask"].bool()),
    average=lambda values: values,
)


def shared_keys(family="gemma4_text", reentrant=None):
    """The last two blocks attend to the keys and values of the first two."""
    sizes = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 64, "initializer_range": 0.1}
    sizes |= {"vocab_size_per_layer_input": 61, "hidden_size_per_layer_input": 4}
    own = (
        {"global_head_dim": 8}
        if family == "gemma4_text"
        else {"laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4}
    )
    return language_model(family, reentrant, layer_types=["sliding_attention", "full_attention"] * 2, **sizes | own)


def watching_queries(seen):
    return lambda engine: seen.extend(lengths_seen(block.self_attn.q_proj) for block in engine.module.model.layers)


@pytest.mark.parametrize("model", ["llama", pytest.param("shared keys", marks=slow)])
@pooled
def test_a_further_layout_stacks_on_slices(model):
    def with_both(parts, plan, sources, *rest):
        return LayoutDecoder(parts, plan, [WITHOUT_PADDING, *sources], *rest)

    build, seen = language_model(reentrant=False) if model == "llama" else shared_keys(), []
    with mock.patch.object(apply, "LayoutDecoder", with_both):
        equals_one_process(build, SPLIT, "right padded", prepare=watching_queries(seen), steps=1)
    assert {length for lengths in seen for length in lengths} == {(24 + 21 + 5) // 2}


@pytest.mark.parametrize(
    ("family", "reentrant"),
    [
        ("gemma4_text", False),
        pytest.param("gemma4_text", True, marks=slow),
        pytest.param("gemma3n_text", None, marks=slow),
    ],
)
@pooled
def test_blocks_that_share_keys_are_split(family, reentrant):
    seen = []
    equals_one_process(shared_keys(family, reentrant), SPLIT, prepare=watching_queries(seen), steps=1)
    assert [set(lengths) for lengths in seen] == [{12}] * 4


@pooled
def test_shared_keys_pass_between_split_and_whole_blocks():
    def hook_first_and_last(engine):
        for block in engine.module.model.layers[::3]:
            block.mlp.register_forward_hook(lambda *_: None)

    def loss(model, given):
        last = model(given["input_ids"], logits_to_keep=1).logits  # The blocks that share keys get only that token.
        return model(**given).loss + last.square().mean()

    equals_one_process(shared_keys(), SPLIT, loss=loss, prepare=hook_first_and_last, steps=1)


@pooled
def test_a_block_that_hands_tensors_on_in_another_container_gets_the_whole_batch():
    def build():
        model = language_model(num_hidden_layers=3)()
        first, _, last = model.model.layers

        def leaving(x, inner=first.forward, **keywords):
            keywords["notes"].state = x.tanh()
            return inner(x, **keywords)

        first.forward = leaving
        last.forward = lambda x, inner=last.forward, **keywords: inner(x + keywords["notes"].state, **keywords)
        decoder = model.model
        decoder.forward = lambda inner=decoder.forward, **keywords: inner(**keywords, notes=types.SimpleNamespace())
        return model

    equals_one_process(build, SPLIT, steps=1)


def sharpened(gradient):
    """Not linear, and it mixes tokens."""
    return gradient * gradient.abs() / gradient.abs().max()


def sharpen_output_gradient(module, args, output):
    output.register_hook(sharpened)


def sharpen_input_gradient(module, args):
    args[0].register_hook(sharpened)


HOOKS = {
    "the embedding's output": lambda decoder: decoder.embed_tokens.register_forward_hook(sharpen_output_gradient),
    "the tied embedding's weight": lambda decoder: decoder.embed_tokens.weight.register_hook(sharpened),
    "a block's input": lambda decoder: decoder.layers[1].register_forward_pre_hook(sharpen_input_gradient),
    "a block's backward": lambda decoder: decoder.layers[0].register_full_backward_pre_hook(
        lambda module, gradients: (sharpened(gradients[0]),)
    ),
    "a layer's output": lambda decoder: decoder.layers[0].mlp.register_forward_hook(sharpen_output_gradient),
    "the last norm's output": lambda decoder: decoder.norm.register_forward_hook(sharpen_output_gradient),
}


@pytest.mark.parametrize("place", HOOKS)
@pooled
def test_a_gradient_hook_sees_the_whole_gradient(place):
    def build():
        HOOKS[place]((model := LLAMA()).model)
        return model

    equals_one_process(build, SPLIT, steps=1)


@pooled
def test_hidden_states_retain_their_whole_gradients():
    found = []
    for model in (start(seeded(LLAMA), SPLIT), seeded(LLAMA)):
        output = model(**text(0, 0), output_hidden_states=True)
        for each in output.hidden_states:
            each.retain_grad()
        output.loss.backward()
        found.append([each.grad for each in output.hidden_states])
    close(*found)


@pooled
def test_the_heads_input_retains_its_whole_gradient():
    def gradient(model, head):
        head.register_forward_pre_hook(lambda module, args: kept.append(args[0]))
        output = model(**text(0, 0))
        kept[-1].retain_grad()
        (output.loss + output.logits.square().mean()).backward()
        return kept[-1].grad

    kept, engine, plain = [], start(seeded(LLAMA), SPLIT), seeded(LLAMA)
    close(gradient(engine, engine.module.lm_head), gradient(plain, plain.lm_head))


@slow
@pooled
def test_a_compiled_block_with_a_layer_that_mixes_tokens():
    build = language_model("lfm2", reentrant=False, layer_types=["conv", "full_attention"])
    engine = equals_one_process(build, SPLIT, prepare=lambda engine: engine.compile("aot_eager"))
    assert all(region.compiled for region in engine._regions)


@pooled
def test_hooks_on_one_rank_alone_see_whole_tensors():
    def hook(engine):
        if dist.get_rank() == 1:
            first, second = engine.module.model.layers
            for module in (first, second.mlp):
                module.register_forward_hook(lambda module, args, output: seen.append(output.sum(2).shape))

    seen = []
    equals_one_process(LLAMA, SPLIT, prepare=hook, steps=1)
    assert seen == [(3, 24)] * 2 * dist.get_rank()


@pooled
def test_a_gradient_that_will_not_be_formed_is_refused():
    engine, kept = start(seeded(LLAMA), SPLIT), []
    block = engine.module.model.layers[1]
    block.forward = lambda x, inner=block.forward, **keywords: kept.append(x) or inner(x, **keywords)
    engine(**text(0, 0))
    with pytest.raises(UsageError, match="Under sequence_parallel, the next block has already used"):
        kept[-1].retain_grad()
