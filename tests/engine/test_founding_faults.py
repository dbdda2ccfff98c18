"""The three silent faults that DeepSpeed's users met, and that the architecture's rules exclude."""

import peft
import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.utils import counters

import truezero
from support.pool import pooled
from support.training import (
    Stack,
    close,
    config,
    forget_earlier_graphs,
    on_ranks,
    parity,
    same_weights,
    seeded,
    sgd,
    start,
    train,
    train_plain,
)


def lora_llama():
    sizes = {"vocab_size": 53, "hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=3, use_cache=False))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, lora).train()


def next_token(model, rank, step):
    ids = torch.randint(3, 50, (2, 9), generator=torch.Generator().manual_seed(100 * step + rank))
    return model(input_ids=ids, labels=ids).loss


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_lora_adapters_are_reduced_under_zero3_checkpointing_and_compile(backend):
    """peft reads `weight.dtype` in each forward. DeepSpeed gathered there, which cost it its hooks when compiled."""

    def run():
        parity(lora_llama, config(3), next_token, prepare=lambda engine: engine.compile(backend))
        assert not counters["graph_break"]
        assert 2 <= counters["stats"]["unique_graphs"] <= 3  # The blocks, and the loss.
        assert not torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint

    on_ranks(run)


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
@pooled(ranks=1)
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


@pytest.mark.parametrize("load", ["load_state_dict", "load_checkpoint"])
@pooled(ranks=4, per_node=2)
def test_hpz_uses_the_new_weights_in_the_first_step_after_a_load(tmp_path, load):
    """DeepSpeed's node-local shard kept the weights from before the load."""
    settings, plain = config(3, zero_hpz_partition_size=2), seeded(Stack, 1)
    engine = start(seeded(Stack), settings)
    with torch.no_grad():
        engine(torch.ones(4, 11))  # Fills the node-local shards.
    if load == "load_state_dict":
        engine.module.load_state_dict(plain.state_dict())
    else:
        start(seeded(Stack, 1), settings).save_checkpoint(tmp_path)
        engine.load_checkpoint(tmp_path)
    close(train(engine, range(1)), train_plain(plain, sgd(plain), range(1)))
    same_weights(engine.module, plain)
