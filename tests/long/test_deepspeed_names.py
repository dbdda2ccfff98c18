"""What scripts import from DeepSpeed for sequences that they slice or tile themselves."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import truezero
from support.language import language_model, text
from support.pool import pooled
from support.training import close, config, on_ranks, parity, same_weights, seeded, sgd, train, train_plain
from truezero.errors import ConfigError, UsageError
from truezero.runtime.sequence_parallel import ulysses_sp
from truezero.sequence.layer import DistributedAttention

slow = pytest.mark.slow
MODELS = {
    "window": language_model("mistral", sliding_window=5, reentrant=False),
    "experts": language_model("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.5),
}


def register(size=2):
    return ulysses_sp.UlyssesSPAttentionHF.register_with_transformers("any/name", "sdpa", size, 4)


def adapter(batches, mpu):
    rank, group = mpu.get_sequence_parallel_rank(), mpu.get_sequence_parallel_group()
    return ulysses_sp.UlyssesSPDataLoaderAdapter(batches, rank, group, mpu.get_sequence_parallel_world_size(), "cpu")


@pytest.mark.parametrize(("name", "stage"), [("window", 3), pytest.param("experts", 1, marks=slow)])
def test_a_plain_script_with_padding_uneven_slices_and_a_slice_without_labels(name, stage):
    def batch(source):
        return text(source, 0, "left padded", length=21 + 2 * source)

    def script():
        mpu, model, plain = register(), seeded(MODELS[name]), seeded(MODELS[name])
        settings = config(stage, clip=0.5) | {"train_batch_size": 4, "truezero": {"chunked_loss": 9}}
        engine = truezero.initialize(model=model, optimizer=sgd(model), config=settings, mpu=mpu)[0]
        for source, own in enumerate(adapter([batch(dist.get_rank())], mpu)):
            labelled = (own["shift_labels"] != -100).sum()
            output = engine(**own, labels=own["shift_labels"])
            dist.all_reduce(total := labelled.clone(), group=mpu.get_sequence_parallel_group())
            if source == 0:
                close(output.logits.detach(), plain_logits(plain, source))
            engine.backward(output.loss.where(labelled > 0, 0.0) * labelled / total)
            engine.step()
        train_plain(plain, sgd(plain), range(2), lambda model, rank, step: model(**batch(step)).loss, clip=0.5)
        same_weights(model, plain)

    def plain_logits(plain, source):
        return plain(**batch(source)).logits.detach().tensor_split(2, 1)[dist.get_rank()]

    on_ranks(script)


@slow
@pytest.mark.parametrize("counted", ["by the group", "by each rank"])
def test_the_auxiliary_loss_counts_once_with_spread_experts(counted):
    def batch(source):
        return text(source, 0, "left padded", length=60) | {"labels": text(source, 0, length=60)["input_ids"]}

    def script():
        mpu, model, plain = register(), seeded(MODELS["experts"]), seeded(MODELS["experts"])
        settings = config(3) | {"expert_parallel": {"enabled": True, "autoep_size": 2}}
        engine = truezero.initialize(model=model, optimizer=sgd(model), config=settings, mpu=mpu)[0]
        for own in adapter([batch(dist.get_rank())], mpu):
            labelled = (own["shift_labels"] != -100).sum()
            dist.all_reduce(total := labelled.clone(), group=mpu.get_sequence_parallel_group())
            count = total if counted == "by the group" else labelled
            engine.backward(engine(**own, labels=own["shift_labels"], num_items_in_batch=count).loss * count / total)
            engine.step()
        train_plain(plain, sgd(plain), range(2), lambda model, rank, step: model(**batch(step)).loss)
        same_weights(model, plain)

    on_ranks(script)


def test_the_adapter_passes_what_is_not_by_token_and_refuses_what_it_cannot_slice():
    def script():
        assert register(1) is None
        mpu, extras = register(), {"cu_seq_lens_q": torch.tensor([0, 5, 24]), "max_length_q": 19}
        own = next(adapter([text(0, 0) | extras | {"pixel_values": torch.ones(1, 24, 2)}], mpu))
        assert own["input_ids"].shape == (3, 12) and own["pixel_values"].shape == (1, 24, 2) and "labels" not in own
        close({name: own[name] for name in extras}, extras)
        sampler = torch.utils.data.DistributedSampler(range(4))
        adapter(torch.utils.data.DataLoader(range(4), sampler=sampler), mpu).set_epoch(3)
        assert sampler.epoch == 3
        with pytest.raises(UsageError, match="has only input_ids"):
            next(adapter([text(0, 0) if dist.get_rank() else {"input_ids": torch.ones(1, 4)}], mpu))
        with pytest.raises(ConfigError, match="got no mpu"):
            truezero.initialize(model=(model := MODELS["window"]()), optimizer=sgd(model), config=config(2))

    on_ranks(script)


def causal(query, key, value):
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    return nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True).transpose(
        1, 2
    )


class Attending(nn.Module):
    """Three query heads for each of three key-value heads, which two ranks cannot share evenly."""

    def __init__(self, attention=causal):
        super().__init__()
        self.project, self.attention = nn.Linear(5, 15 * 4), attention

    def forward(self, x):
        return self.attention(*self.project(x).unflatten(2, (15, 4)).split([9, 3, 3], 2)).square().sum() / 100


LAYOUTS = {
    "mesh_param": ({}, {"mesh_param": (2, 2)}),
    "keys": ({"sequence_parallel_size": 2, "data_parallel_size": 2}, {}),
}


@pytest.mark.parametrize("layout", ["mesh_param", pytest.param("keys", marks=slow)])
def test_distributed_attention_sums_over_a_group_and_averages_over_groups(layout):
    def inputs(rank, step):
        return torch.randn(2, 7, 5, generator=torch.Generator().manual_seed(10 * step + rank // 2))

    def script():
        model, plain, (keys, arguments) = seeded(Attending), seeded(Attending), LAYOUTS[layout]
        engine = truezero.initialize(model=model, optimizer=sgd(model), config=config(3) | keys, **arguments)[0]
        attention = DistributedAttention(causal, engine.get_sequence_parallel_group(), gather_idx=1)
        model.attention = lambda *tensors: attention(*tensors, 0)
        train(engine, range(2), lambda model, rank, step: model(inputs(rank, step).tensor_split(2, 1)[rank % 2]))
        train_plain(plain, sgd(plain), range(2), lambda model, rank, step: model(inputs(rank, step)))
        same_weights(model, plain)
        assert engine.train_batch_size() == 8

    on_ranks(script, 4)


class Tiled(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.head = nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 5)), nn.Linear(5, 7)

    def loss(self, x, labels):
        losses = nn.functional.cross_entropy(self.head(x).flatten(0, -2), labels.flatten(), reduction="none")
        return (losses * (labels.flatten() != -100) / (labels != -100).sum()).sum()

    def forward(self, x, labels, how):
        if how == "whole":
            return self.loss(self.mlp(x), labels)
        x = ulysses_sp.TiledMLP.apply(nn.Sequential.forward, self.mlp, x, 3, [self.mlp[0].weight])
        if how == "fused":
            return ulysses_sp.TiledFusedLogitsLoss.apply(Tiled.loss, self, x, labels, None, 5, [], "mean")
        return ulysses_sp.sequence_tiled_compute(self.loss, 11, 4, {"x": x, "labels": labels}, {}, "x", [], 0, "mean")


@pytest.mark.parametrize("how", ["fused", "by keywords"])
@pooled
def test_tiled_means_count_tokens_and_a_later_factor_reaches_the_head(how):
    def loss(model, rank, step):
        x = torch.randn(2, 11, 5, generator=torch.Generator().manual_seed(10 * step + rank))
        labels = x.argmax(2).masked_fill(torch.arange(11) < 5, -100)
        return model(x, labels, how if isinstance(model, truezero.DeepSpeedEngine) else "whole") / 3

    parity(Tiled, config(3, accumulation=2), loss)


def test_tiled_mlp_repeats_its_dropout_masks():
    x = torch.ones(2, 12, 5, requires_grad=True)
    result = ulysses_sp.TiledMLP.apply(nn.Dropout.forward, nn.Dropout(0.5), x.exp(), 3, [])
    result.square().sum().backward()
    close(x.grad, 2 * result.detach().square())
