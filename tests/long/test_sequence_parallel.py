"""`truezero.sequence_parallel`: a group passes the same batch, and gets the numbers of one process."""

import copy
import itertools
import json
import random

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import truezero
import truezero.features.audit.auditor
from support.families import FAMILIES
from support.language import equals_one_process, language_model, lengths_seen, settings, text
from support.pool import pooled
from support.training import close, on_ranks, same_weights, seeded, sgd, start, train, train_plain
from truezero.errors import ConfigError, RankError, UsageError

slow = pytest.mark.slow
LLAMA = language_model(tie_word_embeddings=True)
WINDOWED = language_model("mistral", sliding_window=5, reentrant=False)
FAMILIES["llava"].load()


def split(size=2, stage=3, **others):
    return settings(stage, sequence_parallel=size, **others)


@pytest.mark.parametrize("layout", ["odd", "packed", "left padded", pytest.param("right padded", marks=slow)])
@pooled
def test_masks_are_kept(layout):
    seen = []

    def watch(engine):
        seen.append(lengths_seen(engine.module.model.layers[0].input_layernorm))

    equals_one_process(WINDOWED, split(), layout, prepare=watch)
    assert max(seen[0]) <= 12


@pytest.mark.parametrize("stage", [*(pytest.param(stage, marks=slow) for stage in range(3)), 3])
@pooled(ranks=4)
def test_two_groups_with_accumulation_clipping_and_savers(stage):
    config = split(2, stage, accumulation=2, clip=0.5, chunked_loss=9, tiled_mlp=9)
    engine = equals_one_process(language_model(reentrant=stage % 2 == 0), config, "packed")
    assert (engine.train_batch_size(), engine.global_samples, engine.dp_world_size) == (16, 32, 2)
    assert engine.get_data_parallel_rank() == dist.get_rank() // 2


@pytest.mark.parametrize("attention", ["sdpa", pytest.param("eager", marks=slow)])
@pytest.mark.parametrize(("heads", "key_heads"), [(8, 2), (2, 1), pytest.param(6, 3, marks=slow)])
@pooled(ranks=3)
def test_any_number_of_heads(heads, key_heads, attention):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "hidden_size": 24}
    equals_one_process(language_model(attention=attention, reentrant=False, **sizes), split(3), "odd", steps=1)


@slow
@pytest.mark.parametrize("length", [2, 3, 4, 8])
@pooled(ranks=3)
def test_any_length(length):
    def loss(model, given):
        return model(input_ids=given["input_ids"], labels=given["input_ids"]).loss

    equals_one_process(LLAMA, split(3), loss=loss, length=length, steps=1)


def preference(model, given):
    """DPO's loss, with the model's own outputs in place of a reference model's."""
    ids = given["input_ids"]
    scores = model(input_ids=ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None]).sum((1, 2))
    with torch.no_grad():
        reference = model(input_ids=ids.flip(0), logits_to_keep=4).logits.mean((1, 2))
    return -nn.functional.logsigmoid(0.1 * (scores - reference).diff()).mean()


def of_hidden_states(model, given):
    output = model(**given, output_hidden_states=True)
    assert {type(each) for each in output.hidden_states} == {torch.Tensor}
    return output.loss + sum(each[:, -1].square().mean() for each in output.hidden_states)


LOSSES = {
    "preference": preference,
    "hidden states": of_hidden_states,
    "backbone": lambda model, given: model.model(given["input_ids"], return_dict=False)[0].cumsum(1).square().mean(),
    "loss and logits": lambda model, given: (output := model(**given)).loss + output.logits.square().mean(),
}


@pytest.mark.parametrize("name", LOSSES)
@pooled
def test_any_loss(name):
    equals_one_process(LLAMA, split(), loss=LOSSES[name], steps=1)


@pooled
def test_one_rank_reads_the_logits_alone():
    engine = start(seeded(LLAMA), split())
    output = engine(**text(0, 0))
    if dist.get_rank() == 1:
        close(output.logits.detach(), seeded(LLAMA)(**text(0, 0)).logits.detach())
    engine.backward(output.loss)


@pooled
def test_an_input_gets_its_whole_gradient():
    gradients = []
    for model in (start(seeded(LLAMA), split()), seeded(LLAMA)):
        embeddings = seeded(lambda: torch.randn(3, 24, 32)).requires_grad_()
        model(inputs_embeds=embeddings, labels=text(0, 0)["labels"]).loss.backward()
        gradients.append(embeddings.grad)
    close(*gradients)


@pytest.mark.parametrize("reentrant", [True, pytest.param(False, marks=slow)])
@pooled
def test_lora_on_a_frozen_embedding(reentrant):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, target_modules="all-linear")
    equals_one_process(lambda: peft.get_peft_model(language_model(reentrant=reentrant)(), lora), split(tiled_mlp=9))


@pytest.mark.parametrize("reentrant", [True, pytest.param(False, marks=slow)])
@pooled
def test_a_checkpoint_of_the_scripts_own_around_a_block(reentrant):
    def wrap(engine):
        for block in engine.module.model.layers:
            block.forward = lambda x, inner=block.forward, **keywords: torch.utils.checkpoint.checkpoint(
                lambda x: inner(x, **keywords), x, use_reentrant=reentrant
            )

    equals_one_process(LLAMA, split(), prepare=wrap, steps=1)


@pytest.mark.parametrize("differing", ["input_ids", "labels", "length"])
@pooled
def test_different_batches_are_refused_on_all_ranks_and_nothing_is_lost(differing):
    def refuse(engine):
        given = text(0, 0, length=24 - 23 * dist.get_rank() * (differing == "length"))
        if differing != "length":
            given[differing][2, -1] = 3 + dist.get_rank()
        with pytest.raises(UsageError, match=r"sequence_parallel 2, the ranks \[0, 1\] must pass the same batch"):
            engine(**given)

    equals_one_process(LLAMA, split(), prepare=refuse, steps=1)


def test_a_rank_that_skips_a_pass_is_told_and_not_paired_with_another_collective():
    def script():
        engine, group = start(seeded(LLAMA), split(stage=0)), dist.new_subgroups(2)[0]
        with pytest.raises(RankError, match="at a different collective"):
            engine(**text(0, 0)) if dist.get_rank() % 2 else dist.barrier(group)

    on_ranks(script, 4)  # Not pooled, since gloo keeps the unfinished barrier.


@slow
@pooled(ranks=4)
def test_groups_may_take_different_paths():
    def loss(model, given):
        first_group = bool(given["labels"][0, 13] != -100)
        return sum(model(**given).loss for _ in range(1 + first_group))

    equals_one_process(WINDOWED, split(), loss=loss, steps=4)


@slow
@pooled(ranks=4)
def test_the_engines_loader_gives_a_group_one_batch():
    model = seeded(LLAMA)
    loader = truezero.initialize(model=model, optimizer=sgd(model), config=split(), training_data=torch.arange(16))[2]
    dist.all_gather_object(taken := [None] * 4, torch.cat(list(loader)).tolist())
    assert taken[0] == taken[1] and taken[2] == taken[3] and sorted(taken[0] + taken[2]) == list(range(16))


@pooled
def test_dropout_differs_between_slices_and_steps_and_follows_the_seed():
    def build():
        model = LLAMA()
        model.model.layers[0].mlp.act_fn = nn.Dropout(0.5)
        return model

    engine, masks = start(seeded(build), split()), []
    record = truezero.tokenwise(lambda module, args, out: masks.append(out == 0))
    engine.module.model.layers[0].mlp.act_fn.register_forward_hook(record)
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        engine(**text(0, 0))
    dist.all_gather_object(ranks := [None] * 2, (masks[0], torch.rand(1)))
    assert torch.equal(masks[0], masks[2]) and not torch.equal(masks[0], masks[1])
    assert not torch.equal(ranks[0][0], ranks[1][0]) and ranks[0][1] == ranks[1][1]


def skipping(draw):
    """A model whose decoder skips each block with a chance of one half."""

    class Blocks(nn.ModuleList):
        def __getitem__(self, index):
            blocks = list(self)[index]
            return (
                [each for each in blocks if not self.training or draw() < 0.5] if isinstance(index, slice) else blocks
            )

    def build():
        model = language_model(num_hidden_layers=4)()
        model.model.layers = Blocks(model.model.layers)
        return model

    return build


@pytest.mark.parametrize("generator", ["torch", "python"])
@pooled
def test_ranks_with_other_random_states_drop_the_layers_of_the_first(generator):
    def loss(model, given):
        seed = 3 + dist.get_rank() * isinstance(model, truezero.DeepSpeedEngine)
        torch.manual_seed(seed), random.seed(seed)
        return model(**given).loss + model(**given).loss

    draw = random.random if generator == "python" else lambda: torch.rand([])
    equals_one_process(skipping(draw), split(), loss=loss, steps=1)


@pooled
def test_a_group_resumes_an_unsplit_run_with_the_random_state_of_its_first_rank(tmp_path):
    unsplit = start(seeded(LLAMA), settings())
    torch.manual_seed(dist.get_rank())
    unsplit.save_checkpoint(tmp_path)
    start(seeded(LLAMA), split()).load_checkpoint(tmp_path)
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(0))


def test_ranks_that_drop_other_layers_by_a_generator_of_their_own_are_told():
    def script():
        draws = itertools.cycle([dist.get_rank(), 1 - dist.get_rank()])
        engine = start(seeded(skipping(lambda: next(draws))), split(stage=0))
        with pytest.raises(RankError, match=r"(?s)heads .* at layers\.0.*heads .* at layers\.1"):
            engine(**text(0, 0))

    on_ranks(script, 2)


@pytest.mark.parametrize("stage", [2, 3])
@pooled
def test_reference_models_and_generation_are_left_alone(stage):
    engine, own = start(seeded(LLAMA), split(stage=stage)), text(dist.get_rank(), 0, length=9 + dist.get_rank())
    plain = seeded(LLAMA)
    if stage < 3:
        close(copy.deepcopy(engine.module)(**own).logits, plain(**own).logits)
    for cache in (True, False):
        options = {"max_new_tokens": 2 + dist.get_rank(), "use_cache": cache}
        assert torch.equal(engine.generate(own["input_ids"], **options), plain.generate(own["input_ids"], **options))


@pooled
def test_a_cache_is_whole_or_refused():
    build = language_model(use_cache=True)
    engine, ids = start(seeded(build), split()), text(0, 0)["input_ids"]
    name = next(name for name in engine(ids) if name in ("cache", "past_key_values"))
    with torch.no_grad():
        cache = engine(ids[:, :-1], use_cache=True)[name]
        close(engine(ids[:, -1:], **{name: cache}).logits, seeded(build)(ids).logits[:, -1:])
        with pytest.raises(UsageError, match="This cache is empty"):
            engine(ids[:, -1:], **{name: engine(ids[:, :-1])[name]})


@slow
@pooled
def test_a_vision_tower_is_left_alone():
    family = FAMILIES["llava"]
    model, plain = seeded(family.build), seeded(family.build)
    engine = start(model, split(chunked_loss=4, tiled_mlp=4))
    towers = (model.model.vision_tower, model.model.language_model)
    seen = [
        lengths_seen(next(m for name, m in each.named_modules() if name.endswith("0.self_attn.q_proj")))
        for each in towers
    ]
    close(
        *(
            run(lambda model, rank, step: model(**family.batch(0, step)).loss)
            for run in (
                lambda loss: train(engine, range(2), loss),
                lambda loss: train_plain(plain, sgd(plain), range(2), loss),
            )
        )
    )
    same_weights(model, plain)
    assert list(map(set, seen)) == [{5}, {4}]


@slow
@pooled
def test_a_classifier_pools_the_whole_sequence():
    config = LLAMA().config

    def loss(model, given):
        return model(given["input_ids"], given["attention_mask"], labels=torch.tensor([0, 1, 1])).loss

    equals_one_process(lambda: transformers.LlamaForSequenceClassification(config), split(), "right padded", loss)


@pooled
def test_a_kernel_like_flash_attention_gets_whole_positions_and_no_square_mask():
    def kernel(module, query, key, value, mask, position_ids, cu_seq_lens_q, **rest):
        calls.append((query.shape[1:3], mask, position_ids.shape[1], cu_seq_lens_q.tolist()))
        pieces = zip(*(each.tensor_split(cu_seq_lens_q[1:-1].tolist(), 2) for each in (query, key, value)), strict=True)
        results = [nn.functional.scaled_dot_product_attention(*p, is_causal=True, enable_gqa=True) for p in pieces]
        return torch.cat(results, 2).transpose(1, 2), None

    def by_documents(module, *args, cu_seq_lens_q=None, **rest):
        bounds = torch.tensor([0, args[0].shape[2]]) if cu_seq_lens_q is None else cu_seq_lens_q
        return kernel(module, *args, cu_seq_lens_q=bounds, **rest)

    calls, bounds = [], torch.tensor([0, 5, 9, 16, 24])[[0, 1, 3, 4]]
    transformers.AttentionInterface.register("by_documents", by_documents)
    engine = start(seeded(language_model(attention="by_documents")), split())
    close(engine(**text(0, 0, "packed"), cu_seq_lens_q=bounds).loss, seeded(LLAMA_UNTIED)(**text(0, 0, "packed")).loss)
    assert calls[-2:] == [((2, 24), None, 24, [0, 5, 16, 24])] * 2


LLAMA_UNTIED = language_model()


class Smoothing(nn.Module):
    """Mixes tokens with a weight that starts at zero, so no comparison of values would find it at first."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.weight = inner, nn.Parameter(torch.zeros(32))

    def forward(self, x):
        return self.inner(x) + self.weight * x.cumsum(1)


class Positional(Smoothing):
    def forward(self, x):
        return self.inner(x) + torch.arange(x.shape[1]).sin()[:, None] * 3


class OnlyInTraining(Smoothing):
    def forward(self, x):
        return self.inner(x + x.roll(1, 1) if self.training else x)


class Counting(Smoothing):
    def __init__(self, inner):
        super().__init__(inner)
        self.register_buffer("tokens", torch.zeros(()))

    def forward(self, x):
        self.tokens += x.shape[1]
        return self.inner(x)


def with_layer(kind, *places):
    model = LLAMA()
    for place in places:
        model.model.layers[place].mlp = kind(model.model.layers[place].mlp)
    return model


@pytest.mark.parametrize("kind", [Smoothing, Positional, OnlyInTraining])
@pooled
def test_an_unknown_layer_gets_the_whole_sequence(kind):
    equals_one_process(lambda: with_layer(kind, 1), split(tiled_mlp=9), steps=3)


@pooled
def test_a_layer_that_counts_tokens_sees_each_once():
    engine = start(with_layer(Counting, 1), split(tiled_mlp=9))
    engine.backward(engine(**text(0, 0)).loss)
    assert engine.module.model.layers[1].mlp.tokens == 24


@pooled
def test_a_head_that_mixes_tokens_is_left_whole():
    def build():
        model = LLAMA_UNTIED()
        model.lm_head = OnlyInTraining(model.lm_head)
        return model

    equals_one_process(build, split(chunked_loss=9), steps=1)


@pooled
def test_inference_mode_before_training():
    def evaluate(engine):
        with torch.inference_mode():
            got, want = engine(**text(0, 0)), seeded(LLAMA)(**text(0, 0))
            close((got.loss, got.logits.clone()), (want.loss, want.logits))

    equals_one_process(LLAMA, split(chunked_loss=9, tiled_mlp=9), prepare=evaluate, steps=1)


@pooled
def test_a_gradient_penalty_is_right_or_refused():
    def penalized(model, given):
        embeddings = seeded(lambda: torch.randn(3, 24, 32)).requires_grad_()
        loss = model(inputs_embeds=embeddings, labels=given["labels"]).loss
        return loss + torch.autograd.grad(loss, embeddings, create_graph=True)[0].square().sum()

    build = language_model(attention="eager")
    equals_one_process(build, split(), loss=penalized, steps=1)
    with pytest.raises(UsageError, match="chunked_loss and tiled_mlp have no second derivatives"):
        penalized(start(build(), split(chunked_loss=9)), text(0, 0))


@pytest.mark.parametrize("stage", [0, 3])
@pooled
def test_one_slices_part_of_a_gradient_is_not_handed_out(stage):
    engine = start(seeded(LLAMA), split(stage=stage))
    with pytest.raises(UsageError, match=r"only this rank's slice of the gradient of model\.norm\.weight"):
        torch.autograd.grad(engine(**text(0, 0)).loss, [engine.module.model.norm.weight])


@pooled
def test_activated_lora_is_refused():
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[5])
    with pytest.raises(ConfigError, match="sequence_parallel cannot be used with aLoRA"):
        start(peft.get_peft_model(LLAMA(), lora), split())


class Bigrams(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) + super().forward(nn.functional.pad(ids[:, :-1], (1, 0)))


@pooled
def test_an_embedding_that_mixes_tokens_is_left_whole():
    def build():
        model = LLAMA_UNTIED()
        model.set_input_embeddings(Bigrams(61, 32))
        return model

    equals_one_process(build, split(), steps=1)


@pooled
def test_a_model_with_nothing_to_split_is_refused_by_name():
    with pytest.raises(ConfigError, match="cannot split LlamaForCausalLM: LlamaDecoderLayer mixes tokens"):
        start(with_layer(Smoothing, 0, 1), split())


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=slow)])
@pooled
def test_the_audit_passes_a_sound_run(compiled, tmp_path):
    config = split(clip=0.5, chunked_loss=9, tiled_mlp=9) | {"audit": {"output": str(tmp_path / "audit.json")}}
    equals_one_process(WINDOWED, config, prepare=lambda engine: compiled and engine.compile("aot_eager"), steps=3)
    dist.barrier()
    steps = json.loads((tmp_path / "audit.json").read_text())["steps"]
    assert [(step["checks"]["splitting"]["result"], step["findings"]) for step in steps] == [("ok", [])] * 2


@slow
@pytest.mark.parametrize("backend", ["counting", "inductor"])
@pooled(ranks=3)
def test_a_compiled_block_is_one_graph_that_all_blocks_share(backend):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    build = language_model(reentrant=False, num_hidden_layers=3)
    chosen = counting if backend == "counting" else backend
    engine = equals_one_process(build, split(3, tiled_mlp=12), "odd", prepare=lambda engine: engine.compile(chosen))
    assert all(region.compiled for region in engine._regions)
    if backend == "counting":
        assert [graph.count("truezero.exchange") for graph in graphs if "exchange" in graph] == [2]


@slow
@pytest.mark.parametrize("how", ["model", "blocks"])
@pooled
def test_the_scripts_own_compile(how):
    def compile_it(engine):
        for module in [engine.module] if how == "model" else engine.module.model.layers:
            module.compile(backend="aot_eager")

    equals_one_process(WINDOWED, split(chunked_loss=9, tiled_mlp=9), prepare=compile_it)


@pytest.mark.parametrize(
    ("config", "told"),
    [
        (split(3), "sequence_parallel is 3, which does not divide the 2 ranks"),
        (split() | {"train_batch_size": 8}, r"x 1 sequence-parallel group\(s\) = 4"),
        (split() | {"sequence_parallel_size": 2}, "Keep one of the two"),
    ],
)
@pooled
def test_sizes_that_do_not_fit_are_refused(config, told):
    with pytest.raises(ConfigError, match=told):
        start(seeded(LLAMA), config)
