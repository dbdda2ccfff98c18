"""Compilation and recomputation, with the two faults that DeepSpeed had there."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.utils import counters

import truezero
from support.pool import pooled
from support.training import GLOO, Stack, batch, close, config, on_ranks, parity, seeded, start, train


def lora_llama():
    sizes = {"vocab_size": 53, "hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=3, use_cache=False))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, lora).train()


def next_token(model, rank, step):
    ids = torch.randint(3, 50, (2, 9), generator=torch.Generator().manual_seed(100 * step + rank))
    return model(input_ids=ids, labels=ids).loss


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_lora_adapters_are_reduced_under_zero3_checkpointing_and_compile(backend):
    """peft reads `weight.dtype` in each forward. DeepSpeed gathered there, which cost it its hooks when compiled."""

    def run():
        parity(lora_llama, config(3), next_token, prepare=lambda engine: engine.compile(backend))
        assert not counters["graph_break"]
        assert 2 <= counters["stats"]["unique_graphs"] <= 3  # The blocks, and the loss.
        assert not torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint

    on_ranks(run, env=GLOO)


def forget_earlier_graphs():
    """A pooled rank keeps the graphs and the counts of the tests before."""
    torch.compiler.reset()
    counters.clear()


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(256))

    def drop(self, x):
        return nn.functional.dropout(x * self.gain)

    def forward(self, x):
        return truezero.checkpointing.checkpoint(self.drop, x)


@pytest.mark.parametrize("around", [False, True], ids=["inside_blocks", "around_blocks_too"])
@pytest.mark.parametrize("stage", [1, 3])
@pooled(ranks=1, env=GLOO)
def test_a_compiled_recomputation_draws_the_mask_of_its_forward(around, stage):
    """With gains of 1, the gradient of the sum is the output itself exactly if the masks agree."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Dropping(), Dropping()])

        def forward(self, x):
            for block in self.blocks:
                x = truezero.checkpointing.non_reentrant_checkpoint(block, x * 2) if around else block(x * 2)
            return x

    forget_earlier_graphs()
    engine = start(Model(), config(stage), lambda model: torch.optim.SGD(model.parameters(), 0.0))
    engine.compile(compile_kwargs={"fullgraph": True})
    for _ in range(2):
        x = torch.ones(4, 256, requires_grad=True)
        y = engine(x)
        torch.rand(3)
        engine.backward(y.sum())
        engine.step()
        assert 150 < y.count_nonzero() < 350
        assert torch.equal(x.grad, y.detach())
    assert counters["stats"]["unique_graphs"] and not counters["graph_break"]


@pooled(ranks=1, env=GLOO)
def test_graphs_grow_with_neither_depth_nor_learning_rates():
    forget_earlier_graphs()
    engine = start(Stack(depth=12), config(3))
    engine.lr_scheduler = torch.optim.lr_scheduler.ExponentialLR(engine.optimizer, 0.9)
    engine.compile("aot_eager")
    train(engine, range(4))
    assert engine.is_compiled
    assert counters["stats"]["unique_graphs"] == 2  # The first block's input needs no gradient.


def test_a_block_that_cannot_be_compiled_runs_eagerly_with_one_warning(capfd):
    def refusing_relu(graph, inputs):
        if "relu" in graph.code:
            raise NotImplementedError("no relu here")
        return graph

    def build():
        model = Stack()
        model.blocks[1][1] = nn.ReLU()
        return model

    on_ranks(lambda: parity(build, config(3), prepare=lambda engine: engine.compile(refusing_relu)), 1, env=GLOO)
    said = capfd.readouterr().err
    assert said.count("cannot be compiled") == 1
    assert "blocks.1 cannot be compiled" in said and "no relu here" in said


def test_a_copy_of_a_compiled_model_computes_with_its_own_weights():
    def run():
        engine, plain = start(seeded(Stack), config(3)), seeded(Stack)
        engine.compile("eager")
        twin = copy.deepcopy(engine.module)
        train(engine, range(1))
        close(twin(batch(0, 0)), plain(batch(0, 0)))

    on_ranks(run, env=GLOO)


def test_torch_is_shown_the_device_whose_generator_it_must_restore(monkeypatch):
    calls, original = [], torch.utils.checkpoint.checkpoint

    def noting(function, *args, **kwargs):
        calls.append([arg.device.type for arg in args])
        return original(function, *args, **kwargs)

    monkeypatch.setattr(torch.utils.checkpoint, "checkpoint", noting)
    monkeypatch.setattr(truezero.checkpointing, "current_device", lambda: torch.device("meta"))
    x = torch.ones(3, requires_grad=True)
    y = truezero.checkpointing.checkpoint(lambda first: first * 3, first=x, preserve_rng_state=False)
    assert calls == [["meta"]]
    assert y.tolist() == [3, 3, 3]
