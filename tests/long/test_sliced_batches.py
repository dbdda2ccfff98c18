"""Scripts that slice their own sequences get the gradient of one process, and their other models the whole context."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.nn.functional import all_gather, all_reduce

import truezero
from support.language import language_model, text
from support.training import Stack, close, config, on_ranks, same_weights, seeded, sgd, squared
from truezero.errors import ConfigError, UsageError
from truezero.runtime.sequence_parallel import ulysses_sp
from truezero.runtime.utils import move_to_device
from truezero.utils import groups

slow = pytest.mark.slow
LLAMA = language_model()


def start(model, settings, trains=True, **options):
    mpu = ulysses_sp.UlyssesSPAttentionHF.register_with_transformers("any/name", "sdpa", 2, 3, **options)
    return truezero.initialize(model=model, optimizer=sgd(model) if trains else None, config=settings, mpu=mpu)[0]


def slices(*batches):
    group = groups._get_sequence_parallel_group()
    return ulysses_sp.UlyssesSPDataLoaderAdapter(batches, dist.get_rank() % 2, group, 2, "cpu")


class SummingGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, group):
        ctx.group, values = group, [torch.empty_like(value) for _ in range(2)]
        dist.all_gather(values, value, group=group)
        return torch.stack(values)

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.clone(), group=ctx.group)
        return gradient[dist.get_rank(ctx.group)], None


class SlicingGather(SummingGather):
    @staticmethod
    def backward(ctx, gradient):
        return gradient[dist.get_rank(ctx.group)], None


def summed(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / 30


def z_loss(logits):
    return logits.logsumexp(2).square().sum() / 500


def gathered(value, group):
    return torch.cat(all_gather(value, group=group), 1)


def own(whole):
    return whole.chunk(2, 1)[dist.get_rank() % 2]


# For each form: a rank's loss from its slice's logits and labels, and that of one process if it is not `summed`.
LOSSES = {
    "all_gather": (lambda x, y, group: sum(all_gather(summed(x, y), group=group)), None),
    "all_reduce": (lambda x, y, group: all_reduce(summed(x, y), group=group), None),
    "functional": (lambda x, y, group: functional.all_reduce(summed(x, y), "sum", group), None),
    "gathered logits": (lambda x, y, group: summed(gathered(x, group), gathered(y, group)), None),
    "gathered twice": (
        lambda x, y, group: all_reduce(summed(gathered(x, group), gathered(y, group)), group=group) / 2,
        None,
    ),
    "gathered and sliced again": (lambda x, y, group: summed(own(gathered(x, group)), y), None),
    "own function that sums": (lambda x, y, group: SummingGather.apply(summed(x, y), group).sum(), None),
    "own function that slices": (lambda x, y, group: SlicingGather.apply(summed(x, y), group).sum(), None),
    "with a local term": (
        lambda x, y, group: all_reduce(summed(x, y), group=group) + z_loss(x),
        lambda x, y: summed(x, y) + z_loss(x),
    ),
    "share of a ratio": (
        lambda x, y, group: summed(x, y) / all_reduce(z_loss(x), group=group),
        lambda x, y: summed(x, y) / z_loss(x),
    ),
}
QUICK = ("all_gather", "gathered and sliced again", "own function that sums", "with a local term")


def labelled(source):
    ids = text(source, 0)["input_ids"]
    return {"input_ids": ids, "shift_labels": ids.roll(-1, 1)}


@pytest.mark.parametrize("form", [pytest.param(form, marks=() if form in QUICK else slow) for form in LOSSES])
def test_a_loss_that_is_combined_over_the_group_counts_once(form):
    def script():
        model, plain, (of_slice, whole) = seeded(LLAMA), seeded(LLAMA), LOSSES[form]
        engine = start(model, config(3, accumulation=2))
        for source, batch in enumerate(slices(labelled(dist.get_rank()))):
            logits = engine(batch["input_ids"]).logits
            engine.backward(of_slice(logits, batch["shift_labels"], engine.seq_parallel_group))
            engine.step()
            ids, labels = labelled(source).values()
            ((whole or summed)(plain(ids).logits, labels) / 2).backward()
        sgd(plain).step()
        same_weights(model, plain)

    on_ranks(script)


@slow
def test_a_head_after_an_all_reduce_counts_once_in_each_of_two_audited_groups(tmp_path):
    def loss(model, ids, total):
        return model.lm_head(total(model.model(ids).last_hidden_state.sum(1)) / 24).square().mean()

    def script():
        model, plain = seeded(LLAMA), seeded(LLAMA)
        engine = start(model, config(2) | {"audit": {"output": tmp_path / "audit.json"}})
        ids = own(labelled(engine.get_data_parallel_rank())["input_ids"])
        loss(model, ids, functools.partial(all_reduce, group=engine.seq_parallel_group)).backward()
        engine.step()
        sum(loss(plain, labelled(source)["input_ids"], lambda state: state) / 2 for source in range(2)).backward()
        sgd(plain).step()
        same_weights(model, plain)

    on_ranks(script, 4)


@pytest.mark.parametrize("how", ["whole", pytest.param("chunked", marks=slow), pytest.param("compiled", marks=slow)])
def test_the_models_own_mean_over_a_slice_is_weighted_by_its_labels(how):
    def script():
        model, plain = seeded(LLAMA), seeded(LLAMA)
        engine = start(model, config(2, accumulation=2) | {"truezero": {"chunked_loss": how == "chunked"}})
        if how == "compiled":
            engine.compile(backend="aot_eager")
        whole = [text(0, 0), text(-7, 1)]  # The first leaves rank 0 no label.
        for source, batch in enumerate(slices(whole[dist.get_rank()])):
            engine.backward(engine(**batch, labels=batch["shift_labels"]).loss)
            engine.step()
            (plain(**whole[source]).loss / 2).backward()
        sgd(plain).step()
        same_weights(model, plain)

    on_ranks(script)


def test_the_models_mean_is_weighted_also_as_a_term_of_a_sum():
    def with_z_loss(output):
        return output.loss.mean() + z_loss(output.logits)

    def script():
        model, plain = seeded(LLAMA), seeded(LLAMA)
        engine = start(model, config(2, accumulation=2))
        for source, batch in enumerate(slices(text(dist.get_rank(), 0))):
            engine.backward(with_z_loss(engine(**batch, labels=batch["shift_labels"])))
            engine.step()
            (with_z_loss(plain(**text(source, 0))) / 2).backward()
        sgd(plain).step()
        same_weights(model, plain)

    on_ranks(script)


def test_labels_that_were_not_shifted_before_slicing_are_refused():
    def script():
        with pytest.raises(UsageError, match="labels without shift_labels"):
            start(seeded(LLAMA), config(2))(**text(dist.get_rank(), 0))

    on_ranks(script)


@pytest.mark.parametrize("combine", [lambda loss: loss, all_reduce], ids=["own loss", "combined loss"])
def test_a_sequence_size_with_a_model_that_exchanges_nothing_is_refused(combine):
    def script():
        model = seeded(Stack)
        engine = truezero.initialize(model=model, optimizer=sgd(model), config=config(3), mesh_param=(1, 2))[0]
        with pytest.raises(ConfigError, match="exchanges nothing"):
            engine.backward(combine(squared(engine, dist.get_rank(), 0)))

    on_ranks(script)


@pytest.mark.parametrize(
    "teacher", ["bare", pytest.param("engine", marks=slow), pytest.param("engine with mpu", marks=slow)]
)
def test_a_teacher_attends_over_the_whole_sequence_and_still_takes_whole_ones(teacher):
    def script():
        model, whole = seeded(LLAMA, 1).eval(), text(0, 0, "left padded")
        given = {name: whole[name] for name in ("input_ids", "attention_mask")}
        want = model(**given).logits
        start(seeded(LLAMA), config(2), disable_in_eval=True)
        if teacher == "engine":
            model = truezero.initialize(model=model, config=config(3))[0]
        if teacher == "engine with mpu":
            model = start(model, config(3), trains=False, disable_in_eval=True)
        batch = move_to_device(next(slices(whole)), "cpu")
        with torch.no_grad():
            close(model(batch["input_ids"].clone(), batch["attention_mask"]).logits, own(want))
            close(model(**given).logits, want)

    on_ranks(script)


def test_hooks_get_slices_and_the_ranks_draw_alike_only_inside_the_model():
    def script():
        engine, seen = start(seeded(LLAMA), config(2)), []
        engine.module.model.layers[0].mlp.register_forward_hook(lambda module, args, out: seen.append(out.shape[1]))
        engine.module.model.rotary_emb.register_forward_hook(lambda *_: seen.append(torch.rand(1)))
        generator = torch.Generator().manual_seed(dist.get_rank())
        torch.set_rng_state(generator.get_state())
        engine(own(text(0, 0)["input_ids"]))
        assert seen == [torch.rand(1, generator=torch.Generator().manual_seed(0)), 12]
        assert dist.get_rank() == 0 or torch.rand(1) == torch.rand(1, generator=generator)

    on_ranks(script)


def test_a_teacher_that_got_a_slice_of_the_scripts_own_before_the_student_is_reported():
    def script():
        student, teacher, ids = start(seeded(LLAMA), config(2)), seeded(LLAMA, 1), text(0, 0)["input_ids"]
        teacher(own(ids))
        with pytest.raises(UsageError, match="same mpu"):
            student(own(ids))

    on_ranks(script)


@pytest.mark.parametrize("key", ["sequence_parallel_size", pytest.param("sequence_parallel", marks=slow)])
def test_every_way_to_ask_for_the_data_parallel_rank_counts_groups(key):
    def script():
        settings = config(1) | ({key: 2} if key == "sequence_parallel_size" else {"truezero": {key: 2}})
        engine, rank = (
            truezero.initialize(model=(model := LLAMA()), optimizer=sgd(model), config=settings)[0],
            dist.get_rank(),
        )
        assert engine.get_data_parallel_rank() == groups.get_data_parallel_rank() == rank // 2
        assert engine.dp_world_size == groups.get_data_parallel_world_size() == 2
        for group in (engine.data_parallel_group, groups.get_data_parallel_group()):
            assert dist.get_process_group_ranks(group) == [rank % 2, rank % 2 + 2]
        with truezero.zero.Init(data_parallel_group=engine.data_parallel_group):
            assert nn.Linear(3, 5).weight.shape == (5, 3)

    on_ranks(script, 4)


def test_move_to_device_reaches_nested_tensors_and_leaves_other_values():
    moved = move_to_device({"ids": [torch.ones(2), (torch.ones(1),)], "length": 3}, "meta")
    assert moved["ids"][0].is_meta and moved["ids"][1][0].is_meta and moved["length"] == 3
