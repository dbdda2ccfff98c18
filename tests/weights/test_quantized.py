"""Quantised bases at stage 3: bitsandbytes' 4 and 8 bits, and torchao's subclasses."""

import copy
import os
import weakref

import bitsandbytes
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import truezero
from support.pool import pooled
from support.training import close, config, seeded, sgd, start, train, train_plain
from truezero.core.subclasses import dense, is_wrapper
from truezero.errors import CheckpointError

WIDTH = 272  # Large enough for the scales to be sharded too.


def four_bit(**options):
    def build():
        layer = bitsandbytes.nn.Linear4bit(WIDTH, WIDTH, False, torch.float32, quant_type="nf4", **options).to("cpu")
        layer.support_avx512bf16_for_cpu = False
        return layer

    return build


def torchao():
    quantize_(layer := nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False), Int8WeightOnlyConfig())
    return layer


LAYERS = {
    "4 bits": four_bit(compress_statistics=False),
    "4 bits in bf16, nested": four_bit(quant_storage=torch.bfloat16),
    "4 bits in fp32": four_bit(quant_storage=torch.float32),
    "8 bits": lambda: bitsandbytes.nn.Linear8bitLt(WIDTH, WIDTH, bias=False, has_fp16_weights=False).to("cpu"),
    "torchao": torchao,
}


class Block(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.scale, self.base = nn.Parameter(torch.ones(WIDTH)), layer()

    def forward(self, x):
        return x + self.base(x * self.scale).tanh()


def model_of(kind, seed=0):
    return seeded(lambda: nn.Sequential(*(Block(LAYERS[kind]) for _ in range(3))), seed)


def gathered_units(engine):
    return {flat.name for flat in engine._sharded.flats if flat.placement.packed and flat.buffer}


def as_bytes(state):
    values = {name: dense(value) if is_wrapper(value) else value for name, value in state.items()}
    return {name: value.reshape(-1).view(torch.uint8).clone() for name, value in values.items() if "scale" not in name}


SETTINGS = {
    "plain": config(3),
    "offloaded": config(3, offload_param={"device": "cpu"}),
    "qwZ": config(3, zero_quantized_nontrainable_weights=True),
    "budget": config(3) | {"truezero": {"memory_budget": "90%"}},
    "audit": config(3) | {"audit": {"enabled": True}},
    "persistent": config(3, stage3_param_persistence_threshold=10**6),
}


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("kind", LAYERS)
@pooled(ranks=3)
def test_it_trains_as_one_process_from_the_bits_of_rank_0(tmp_path, kind, settings):
    os.chdir(tmp_path)  # For the audit's report.
    engine, plain = start(model_of(kind, dist.get_rank()), SETTINGS[settings]), model_of(kind)
    close(train(engine, range(3)), train_plain(plain, sgd(plain), range(3)))
    close([block.scale.detach() for block in engine.module], [block.scale.detach() for block in plain])
    close(as_bytes(engine.module.state_dict()), as_bytes(plain.state_dict()), 0)


@pytest.mark.parametrize("kind", LAYERS)
@pooled(ranks=3)
def test_a_rank_holds_its_share_also_between_forward_and_backward(kind):
    engine = start(model_of(kind), config(3))
    held = sum(flat.master.stored.nbytes for flat in engine._sharded.flats if flat.placement.packed)
    assert 0.4 < held / WIDTH**2 < (0.7 if kind.startswith("4") else 1.1)
    gathered = []
    for flat in (flat for flat in engine._sharded.flats if flat.placement.packed):
        flat.after_binding.append(lambda flat=flat: gathered.append(weakref.ref(flat.buffer.data.untyped_storage())))
    for _ in range(2):
        loss = engine(torch.ones(2, WIDTH)).sum()
        assert gathered and all(storage() is None for storage in gathered)
        engine.backward(loss)
        engine.step()


@pooled
def test_mixed_precision_rounds_neither_the_bytes_nor_the_scales():
    engine = start(model_of("4 bits in fp32"), config(3, precision="bf16"))
    close(as_bytes(engine.module.state_dict()), as_bytes(model_of("4 bits in fp32").state_dict()), 0)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("stages", [(3, 2), (2, 3)], ids=str)
@pooled(ranks=3)
def test_a_checkpoint_moves_between_sharded_and_whole_weights(tmp_path, kind, stages):
    engine, plain = start(model_of(kind), config(stages[0])), model_of(kind)
    close(train(engine, range(1)), train_plain(plain, optimizer := sgd(plain), range(1)))
    engine.save_checkpoint(tmp_path)
    (engine := start(model_of(kind), config(stages[1]))).load_checkpoint(tmp_path)
    close(train(engine, range(1, 3)), train_plain(plain, optimizer, range(1, 3)))


@pooled
def test_other_scales_are_refused(tmp_path):
    start(model_of("4 bits"), config(3)).save_checkpoint(tmp_path)
    with pytest.raises(CheckpointError, match=r"0\.base\.weight\.absmax differs"):
        start(model_of("4 bits", 1), config(3)).load_checkpoint(tmp_path)


@pytest.mark.parametrize("kind", LAYERS)
@pooled
def test_the_whole_model_can_be_saved_copied_and_initialized_again(tmp_path, kind):
    engine, plain, inputs = start(model_of(kind), config(3)), model_of(kind), torch.ones(2, WIDTH)
    engine.save_16bit_model(tmp_path)
    close(as_bytes(torch.load(tmp_path / "pytorch_model.bin")), as_bytes(plain.state_dict()), 0)
    close(copy.deepcopy(engine.module)(inputs), plain(inputs))
    with truezero.zero.GatheredParameters(engine.module.parameters()):
        assert len(gathered_units(engine)) == 3
    close(train(start(engine.module, config(2)), range(2)), train_plain(plain, sgd(plain), range(2)))


@pooled
def test_save_pretrained_of_a_torchao_model(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    seeded(lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=20))).save_pretrained(
        tmp_path
    )
    dist.barrier()
    quantization, tokens = transformers.TorchAoConfig(Int8WeightOnlyConfig()), torch.arange(6)[None]
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=quantization)
    want = model(tokens).logits
    start(model, config(3)).module.save_pretrained(tmp_path / "out")
    dist.barrier()
    close(transformers.LlamaForCausalLM.from_pretrained(tmp_path / "out")(tokens).logits, want, 0)
