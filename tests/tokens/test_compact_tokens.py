"""`remove_padding` and `share_prefixes` give the numbers of one process on the padded batch, from fewer tokens."""

import contextlib
import copy
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import truezero
from support.auditing import passes_unnoticed
from support.language import SIZES, language_model, lengths_seen, settings
from support.padded import COMPACT, ROWS, compact_parity, distinct_tokens, last_mlp, padded, real_tokens
from support.pool import pooled
from support.training import Stack, close, forget_earlier_graphs, masters, parity, seeded, start
from truezero.errors import ConfigError, UsageError

slow = pytest.mark.slow
alone = pooled(ranks=1)
LLAMA = language_model()
WIDTH = 18
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


def compact(build=LLAMA, **keys):
    return start(seeded(build), settings(**COMPACT | keys))


def without_labels(inputs):
    return {name: value for name, value in inputs.items() if name != "labels"}


@pytest.mark.parametrize("rows", ["right padded", "pairs", "groups", "turns", "gaps"])
@alone
def test_each_distinct_token_is_computed_once(rows):
    assert compact_parity(LLAMA, rows) == {distinct_tokens(rows)}


@alone
def test_remove_padding_alone_shares_nothing():
    assert compact_parity(LLAMA, "groups", share_prefixes=False) == {real_tokens("groups")}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@alone
def test_share_prefixes_alone_computes_the_padding(attention):
    def on_all_logits(model, inputs):
        return model(**without_labels(inputs)).logits.square().mean()

    seen = compact_parity(language_model(attention=attention), "groups", on_all_logits, remove_padding=False)
    assert seen == {5 * WIDTH - real_tokens("groups") + distinct_tokens("groups")}


@pytest.mark.parametrize(("stage", "reentrant"), [(3, False), pytest.param(2, True, marks=slow)])
@pooled
def test_checkpointed_blocks_on_ranks_with_other_batches(stage, reentrant):
    def loss_of(model, rank, step):
        return model(**padded(list(ROWS)[(2 * step + 5 * rank) % 6], step)).loss

    parity(language_model(reentrant=reentrant), settings(stage, **COMPACT), loss_of)


FAMILIES = {
    # It numbers the columns, and hands its mask on by position.
    "gpt2": ("gpt2", NO_DROPOUT | {"reentrant": False}),
    # It counts the real tokens.
    "opt": ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0}),
    # The largest position, which only padding has, chooses the frequencies.
    "longrope": ("phi3", {"rope_parameters": LONG_ROPE | {"factor": 4.0}, "original_max_position_embeddings": 16}),
    "window": ("mistral", {"sliding_window": 4}),
    "soft cap": ("gemma2", {"sliding_window": 4, "attention": "eager", "attn_logit_softcapping": 1.0}),
    "sinks": ("gpt_oss", {"sliding_window": 4, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "convolution": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "router": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}),
}


@pytest.mark.parametrize("kind", FAMILIES)
@alone
def test_positions_masks_and_layers_stay_the_models_own(kind):
    family, changes = FAMILIES[kind]
    routing = {"output_router_logits": True, "router_aux_loss_coef": 1.0} if kind == "router" else {}
    seen = compact_parity(language_model(family, **changes | routing), [row + "." for row in ROWS["groups"]])
    assert seen == {distinct_tokens("groups")}


@alone
def test_rows_do_not_see_each_other_when_the_config_asks_for_a_cache():
    assert compact_parity(language_model(use_cache=True), "pairs") == {distinct_tokens("pairs")}


@alone
def test_one_more_token_on_a_copy_of_an_empty_cache_is_refused():
    engine, inputs = compact(language_model(use_cache=True)), padded("pairs")
    cache = copy.deepcopy(engine(**inputs).past_key_values)
    with pytest.raises(UsageError, match="This cache is empty"):
        engine(inputs["input_ids"][:, -1:], past_key_values=cache)


@alone
def test_a_checkpoint_around_a_model_that_gets_embeddings():
    def checkpointed(model, inputs):
        embeddings = getattr(model, "module", model).get_input_embeddings()(inputs["input_ids"])
        rest = {name: inputs[name] for name in ("attention_mask", "labels")}
        return checkpoint(lambda given: model(inputs_embeds=given, **rest).loss, embeddings, use_reentrant=False)

    assert compact_parity(LLAMA, "right padded", checkpointed, share_prefixes=False) == {real_tokens("right padded")}


@alone
def test_packed_rows_keep_their_documents_apart():
    def packed(model, inputs):
        positions = torch.cat([torch.arange(n) for n in (5, WIDTH - 5)]).expand(2, -1)
        return model(input_ids=inputs["input_ids"], labels=inputs["labels"], position_ids=positions).loss

    assert compact_parity(LLAMA, ["abcDEF", "abcGHI"], packed) == {27}


@alone
def test_equal_tokens_at_other_positions_are_not_shared():
    def shifted(model, inputs):
        return model(**inputs, position_ids=torch.arange(WIDTH) + torch.arange(4)[:, None]).loss

    assert compact_parity(LLAMA, "pairs", shifted) == {real_tokens("pairs")}


@alone
def test_a_prompt_that_is_cut_in_two_places_is_not_shared():
    assert compact_parity(LLAMA, ["abcD", "bcE."]) == {21}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("labelled", ["the first token", "the padding"])
@alone
def test_padding_that_predicts_a_label_is_kept(labelled, attention):
    def loss(model, inputs):
        ignored = (inputs["attention_mask"] == 0) & (labelled == "the first token")
        return model(**inputs | {"labels": inputs["input_ids"].masked_fill(ignored, -100)}).loss

    (count,) = compact_parity(language_model(attention=attention), "groups", loss)
    assert distinct_tokens("groups") < count < 5 * WIDTH


@alone
def test_a_reward_model_with_another_pad_id_gets_its_position():
    def build():
        config = transformers.LlamaConfig(**SIZES, num_labels=1)
        return transformers.LlamaForSequenceClassification(config)

    def reward(model, inputs):
        return model(inputs["input_ids"], inputs["attention_mask"]).logits.square().mean()

    assert compact_parity(build, "right padded", reward) == {real_tokens("right padded") + 2}


@alone
def test_a_question_answering_head_gets_all_columns():
    def build():
        return transformers.LlamaForQuestionAnswering(transformers.LlamaConfig(**SIZES))

    def span(model, inputs):
        columns = torch.tensor([4, 2, 7])
        return model(**without_labels(inputs), start_positions=columns, end_positions=columns + 1).loss

    assert compact_parity(build, "right padded", span) == {WIDTH}


@alone
def test_a_text_tower_that_pools_its_last_column_gets_it():
    def build():
        return transformers.SiglipTextModel(transformers.SiglipTextConfig(**SIZES, projection_size=4))

    def loss_of(model, rank, step):
        return model(**without_labels(padded("right padded"))).pooler_output.square().mean()

    parity(build, settings(**COMPACT), loss_of, steps=1)


@pytest.mark.parametrize("hooked", [False, True])
@alone
def test_dropped_positions_are_zero(hooked):
    engine, inputs = compact(language_model("gpt2", **NO_DROPOUT), share_prefixes=False), padded("groups")
    decoder = engine.module.base_model
    if hooked:  # The last norm then computes the whole batch, and adds its bias.
        decoder.ln_f.bias.register_hook(lambda gradient: gradient)
        with truezero.zero.GatheredParameters(decoder.ln_f.bias), torch.no_grad():
            decoder.ln_f.bias.fill_(1)
    hidden = decoder(**without_labels(inputs)).last_hidden_state
    assert torch.equal(hidden.abs().sum(2) > 0, inputs["attention_mask"].bool())


@pooled
def test_a_gradient_at_a_dropped_position_stops_every_rank_and_changes_no_weight():
    engine = compact()
    before = masters(engine.module)
    logits = engine(**without_labels(padded("pairs" if dist.get_rank() else "full"))).logits
    engine.backward(logits.logsumexp(2).mean())
    with pytest.raises(UsageError, match="Under remove_padding that position is not computed"):
        engine.step()
    close(masters(engine.module), before, 0)


FLAT_AT_ZERO = {
    "square": lambda logits, teacher: logits.square(),
    "product": lambda logits, teacher: logits * logits,
    "shifted absolute value": lambda logits, teacher: (logits - teacher)[:, :-1].abs(),
    "norm": lambda logits, teacher: logits.norm(dim=-1, keepdim=True),
    "mse": lambda logits, teacher: nn.functional.mse_loss(logits, teacher, reduction="none"),
    "kl": lambda logits, teacher: teacher.softmax(-1) * (teacher.log_softmax(-1) - logits.log_softmax(-1)),
}


@pytest.mark.parametrize("term", FLAT_AT_ZERO)
@alone
def test_a_loss_with_no_slope_at_the_dropped_positions_must_be_masked_too(term):
    def per_token(model, inputs):
        logits = model(**without_labels(inputs)).logits
        return FLAT_AT_ZERO[term](logits, logits.detach().flip(-1)).mean(-1)

    def masked(model, inputs):
        values = per_token(model, inputs)
        return (values * inputs["attention_mask"][:, : values.shape[1]]).mean()

    assert compact_parity(LLAMA, "pairs", masked) == {distinct_tokens("pairs")}
    engine = compact()
    engine.backward(per_token(engine, padded("pairs")).mean())
    with pytest.raises(UsageError, match="Under remove_padding that position is not computed"):
        engine.step()


@alone
def test_a_mask_below_a_square_is_a_mask():
    def loss(model, inputs):
        return (model(**without_labels(inputs)).logits * inputs["attention_mask"][..., None]).square().mean()

    assert compact_parity(LLAMA, "pairs", loss) == {distinct_tokens("pairs")}


@alone
def test_a_head_on_a_frozen_decoder_may_read_the_padding():
    def build():
        (model := LLAMA()).model.requires_grad_(False)
        return model

    def pooled_over_all(model, inputs):
        return model(**without_labels(inputs)).logits.mean(1).square().mean()

    assert compact_parity(build, "right padded", pooled_over_all, lines=["the decoder is frozen"]) == {WIDTH}


@alone
def test_an_overflow_is_not_taken_for_a_read_of_padding():
    engine = compact()
    engine.backward(engine(**padded("pairs")).loss * torch.inf)
    engine.step()
    assert engine.skipped_steps == 1


def from_embeddings(change):
    def loss(model, inputs):
        return model(inputs_embeds=change(model.get_input_embeddings()(inputs.pop("input_ids"))), **inputs).loss

    return loss


@pytest.mark.parametrize("change", [Tensor.contiguous, torch.detach], ids=["with a graph", "detached"])
@alone
def test_equal_embeddings_are_shared(change):
    assert compact_parity(LLAMA, "pairs", from_embeddings(change)) == {distinct_tokens("pairs")}


@alone
def test_other_embeddings_of_equal_ids_are_not_shared():
    loss = from_embeddings(lambda each: each.detach() + torch.arange(4)[:, None, None] / 8)
    assert compact_parity(LLAMA, "pairs", loss) == {real_tokens("pairs")}


@alone
def test_equal_embeddings_from_other_weights_get_their_own_gradients():
    def build():
        (model := LLAMA()).offsets = nn.Parameter(torch.zeros(4, 1, 32))
        return model

    def loss(model, inputs):
        return from_embeddings(lambda each: each + model.offsets)(model, inputs)

    assert compact_parity(build, "pairs", loss, lines=["inputs_embeds needs a gradient"]) == {real_tokens("pairs")}


@alone
def test_images_that_a_new_projector_maps_to_zero_get_their_own_gradients():
    def build():
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        vision |= {"image_size": 8, "patch_size": 4}
        # With the usual epsilon, each norm of a zero embedding magnifies rounding a thousandfold.
        text = SIZES | {"rms_norm_eps": 1e-2}
        config = transformers.Gemma3Config(
            text_config=text, vision_config=vision, image_token_index=1, mm_tokens_per_image=4
        )
        return transformers.Gemma3ForConditionalGeneration(config)

    def loss(model, inputs):
        inputs["input_ids"][:, 1:5] = 1
        images = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))[[0, 0, 1]]
        return model(**inputs, pixel_values=images, token_type_ids=(inputs["input_ids"] == 1).long()).loss

    seen = compact_parity(build, ["abC.", "abDE", "abF."], loss, steps=2, lines=["embeddings are zero"])
    assert seen == {30, 23}  # Then all rows share the first token, and two their image and prompt.


@alone
def test_the_gradient_of_shared_embeddings_is_refused():
    engine, inputs = compact(), padded("pairs")
    embeddings = engine.module.get_input_embeddings()(inputs.pop("input_ids"))
    with pytest.raises(UsageError, match="no gradient of their own for inputs_embeds"):
        torch.autograd.grad(engine(inputs_embeds=embeddings, **inputs).loss, embeddings)


@alone
def test_a_hook_that_treats_rows_apart_turns_sharing_off():
    def build():
        steering = torch.arange(4)[:, None, None] / 8
        (model := LLAMA()).model.layers[0].register_forward_hook(lambda module, args, output: output + steering)
        return model

    assert compact_parity(build, "pairs", lines=["a hook of the script's"]) == {real_tokens("pairs")}


@alone
def test_the_gradient_of_shared_hidden_states_is_refused():
    output = compact()(**padded("pairs"), output_hidden_states=True)
    with pytest.raises(UsageError, match="Under share_prefixes"):
        output.hidden_states[1].retain_grad()


@alone
def test_nothing_is_shared_while_dropout_is_active():
    engine = compact(language_model(attention_dropout=0.1))
    seen = lengths_seen(last_mlp(engine.module))
    with mock.patch.object(truezero.log, "warn_once") as warn:
        engine(**padded("pairs"))
        engine.eval()(**padded("pairs"))
    assert seen == [real_tokens("pairs"), distinct_tokens("pairs")]
    assert ["attention_dropout" in call.args[0] for call in warn.call_args_list] == [True]


@alone
def test_dropout_that_is_off_in_the_modules_alone_allows_sharing():
    def build():
        model = language_model("gpt2")()
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0
        return model

    assert compact_parity(build, "pairs") == {distinct_tokens("pairs")}


@alone
def test_nothing_is_shared_in_a_block_that_draws_with_no_rate_to_be_seen():
    def build():
        mlp = (model := LLAMA()).model.layers[0].mlp
        mlp.forward = lambda x, inner=mlp.forward: nn.functional.dropout(inner(x), 1e-9, mlp.training)
        return model

    assert compact_parity(build, "pairs", lines=["layers.0 draws random numbers"]) == {real_tokens("pairs")}


@alone
def test_nothing_is_shared_where_attention_is_not_causal():
    seen = compact_parity(language_model(is_causal=False), "pairs", lines=["attention is not causal"])
    assert seen == {real_tokens("pairs")}


@alone
def test_a_four_dimensional_mask_of_the_scripts_runs_padded():
    def loss(model, inputs):
        return model(**inputs | {"attention_mask": inputs["attention_mask"].bool()[:, None, None]}).loss

    assert compact_parity(LLAMA, "pairs", loss, lines=["a mask or a per-row input"]) == {WIDTH}


def with_mask_edited(edit):
    def hook(module, args, kwargs):
        edit(kwargs["attention_mask"])

    (model := LLAMA()).model.layers[1].register_forward_pre_hook(hook, with_kwargs=True)
    return model


@alone
def test_a_mask_that_a_hook_edits_in_place_is_obeyed():
    def build():
        return with_mask_edited(lambda mask: mask[..., 8:, 7].fill_(False))

    assert compact_parity(build, "groups", share_prefixes=False) == {real_tokens("groups")}


@alone
def test_a_mask_that_shows_the_padding_is_refused():
    engine = compact(lambda: with_mask_edited(lambda mask: mask.fill_(True)), share_prefixes=False)
    with pytest.raises(UsageError, match="attend to padding, which remove_padding"):
        engine(**padded("groups"))


@pytest.mark.parametrize("rows", [3, *(pytest.param(rows, marks=slow) for rows in (1, 8, WIDTH, 32))])
@alone
def test_keys_that_blocks_hand_on_with_as_many_rows_as_another_size(rows):
    def build():
        sizes = {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 3}
        sizes |= {"num_attention_heads": 3, "num_key_value_heads": 3, "global_head_dim": 8}
        sizes |= {"vocab_size_per_layer_input": 61, "hidden_size_per_layer_input": 4, "initializer_range": 0.1}
        model = language_model("gemma4_text", **sizes)()
        model.model.layers[1].mlp.register_forward_hook(lambda *_: None)  # It hands whole keys to a compact block.
        return model

    batch = (ROWS["groups"] * 7)[:rows]
    real = 3 * sum(map(str.isalpha, "".join(batch)))
    assert compact_parity(build, batch, share_prefixes=False, lines=["A hook of the script's runs inside"]) == {real}


@alone
def test_the_math_kernel_keeps_its_second_derivatives():
    def with_penalty(model, inputs):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            loss, weight = model(**inputs).loss, model.model.layers[0].input_layernorm.weight
            return loss + torch.autograd.grad(loss, weight, create_graph=True)[0].square().sum()

    assert compact_parity(LLAMA, "pairs", with_penalty, stage=2) == {distinct_tokens("pairs")}


@alone
def test_a_kernel_of_the_scripts_gets_the_padded_layout():
    def kernel(module, query, *args, **kwargs):
        shapes.add(query.shape[::2])
        return transformers.AttentionInterface()["sdpa"](module, query, *args, **kwargs)

    shapes = set()
    with mock.patch.dict(transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS._local_mapping, sdpa=kernel):
        assert compact_parity(LLAMA, "groups") == {distinct_tokens("groups")}
    assert (5, WIDTH) in shapes and all(rows > 1 for rows, _ in shapes)


@alone
def test_the_proof_finds_a_model_that_reads_its_padding_though_the_first_batch_has_none():
    def build():
        model = LLAMA()
        model.model.forward = lambda inner=model.model.forward, **inputs: inner(**inputs | {"attention_mask": None})
        return model

    assert compact_parity(build, ("full", "groups"), steps=2, lines=["would change the numbers"]) == {WIDTH}


@alone
def test_a_model_whose_blocks_all_mix_tokens_computes_the_padded_batch():
    with mock.patch.object(truezero.log, "warn") as warn:
        assert compact_parity(language_model("bloom"), "groups") == {WIDTH}
    assert [call.args[0].split()[0] for call in warn.call_args_list] == list(COMPACT)


@alone
def test_another_kind_of_model_refuses_a_key_by_name_and_fast_leaves_it_out():
    with pytest.raises(ConfigError, match="share_prefixes cannot be used, since Stack is not"):
        start(Stack(), settings(share_prefixes=True))
    with mock.patch.object(truezero.log, "inform") as inform:
        start(Stack(), settings(fast=True))
    assert sum("is left out, since Stack" in call.args[0] for call in inform.call_args_list) == 3


@pytest.mark.parametrize("use_cache", [True, False])
@alone
def test_generation_is_untouched(use_cache):
    options = without_labels(padded("groups")) | {"max_new_tokens": 2, "do_sample": False, "use_cache": use_cache}
    engine = compact()
    seen = lengths_seen(last_mlp(engine.module))
    assert torch.equal(engine.eval().module.generate(**options), seeded(LLAMA).eval().generate(**options))
    assert seen[0] == WIDTH


@alone
def test_a_reference_model_gives_the_policys_bits():
    config, inputs = settings(precision="bf16", **COMPACT), without_labels(padded("turns"))
    policy, reference = start(seeded(LLAMA), config), start(seeded(LLAMA), config, None).eval()
    seen = lengths_seen(last_mlp(reference.module))
    with torch.no_grad():
        want = reference(**inputs).logits
    assert torch.equal(policy(**inputs).logits, want) and seen == [distinct_tokens("turns")]


@alone
def test_lora_with_checkpointing():
    import peft

    def build():
        options = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(language_model(reentrant=True)(), options)

    assert compact_parity(build, "turns") == {distinct_tokens("turns")}


@slow
@alone
def test_qlora():
    import peft

    def build():
        seeded(language_model(hidden_size=64, intermediate_size=64)).save_pretrained("model")
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = transformers.AutoModelForCausalLM.from_pretrained("model", quantization_config=four_bits)
        options = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(peft.prepare_model_for_kbit_training(model), options).train()

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        assert compact_parity(build, "turns") == {distinct_tokens("turns")}


@slow
@pooled
def test_the_audit_finds_nothing(tmp_path):
    def loss_of(model, rank, step):
        return model(**padded("groups", 10 * step + rank)).loss

    passes_unnoticed(language_model(reentrant=False), settings(**COMPACT), tmp_path, loss_of, steps=2)


@alone
def test_chunks_and_tiles():
    assert compact_parity(LLAMA, "turns", chunked_loss=7, tiled_mlp=7) == {distinct_tokens("turns")}


@alone
def test_one_graph_serves_all_lengths_and_trees():
    batches = [
        ["abC.", "abDE", "fG.."],
        ["aBCDE", "fG...", "hIJ.."],
        ["abC...", "abC...", "abDEFG"],
        ["aB", "aC", "d."],
    ]

    def loss_of(model, rank, step):
        inputs = padded(batches[step], step)
        hidden = getattr(model, "module", model).model(**without_labels(inputs)).last_hidden_state
        return (hidden[..., 0] * inputs["attention_mask"]).square().mean()

    forget_earlier_graphs()
    build = language_model(reentrant=False, num_hidden_layers=1)
    engine = parity(build, settings(**COMPACT), loss_of, steps=4, prepare=lambda engine: engine.compile("aot_eager"))
    assert all(region.compiled for region in engine._regions) and not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == 1
