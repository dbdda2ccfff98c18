import pytest
import safetensors.torch
import torch
import torch.distributed as dist

from support.checkpoints import Tiny, assert_same, own_batch, tiny_engine
from support.pool import pooled
from support.ranks import run_ranks
from support.training import adamw, config, masters, seeded, start, train, weights
from truezero.cli.export import export
from truezero.errors import CheckpointError
from truezero.utils import zero_to_fp32


def computed_with(engine):
    state = weights(engine.module) | dict(engine.module.named_buffers())
    return state | {"head.weight": state["embed.weight"]}


@pytest.mark.parametrize("threshold", [0, 10**6], ids=["gathered", "persistent"])
@pooled
def test_a_rank_that_lists_its_weights_in_another_order_saves_and_loads_the_same(tmp_path, threshold):
    """peft's `target_parameters` moves a weight to the end of its module on a rank that has run a pass."""

    def build():
        model = torch.nn.Linear(32, 32, bias=False)
        model.frozen = torch.nn.Parameter(torch.randn(32, 32), requires_grad=False)
        return model

    engine = start(seeded(build), config(3, stage3_param_persistence_threshold=threshold))
    if dist.get_rank() == 1:
        torch.nn.utils.parametrize.register_parametrization(engine.module, "weight", torch.nn.Identity())
        torch.nn.utils.parametrize.remove_parametrizations(engine.module, "weight", leave_parametrized=False)
        assert list(engine.module.state_dict(keep_vars=True)) == ["frozen", "weight"]
    engine.save_16bit_model(tmp_path)
    engine.save_checkpoint(tmp_path / "checkpoint")
    engine.load_checkpoint(tmp_path / "checkpoint")
    for state in (torch.load(tmp_path / "pytorch_model.bin"), weights(engine.module)):
        assert_same(dict(state), dict(seeded(build).state_dict()))


@pooled(ranks=3)
def test_the_consolidated_state_dict_is_whole_on_rank_0_only():
    engine = tiny_engine(config(3, precision="bf16"))
    train(engine, range(1), own_batch)
    expected = computed_with(engine)
    state = engine._zero3_consolidated_16bit_state_dict()
    trainable = engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=True)
    if dist.get_rank() > 0:
        assert state is None and trainable is None
        return
    assert_same(dict(state), expected)
    assert list(state) == list(Tiny().state_dict()) and state["head.weight"] is state["embed.weight"]
    assert state.keys() - trainable.keys() == {"frozen.weight"}


@pytest.mark.parametrize("stage", [2, 3])
@pooled
def test_save_16bit_model_writes_a_complete_file(tmp_path, stage):
    engine = tiny_engine(config(stage, precision="bf16"))
    train(engine, range(1), own_batch)
    if stage == 3 or dist.get_rank() == 0:  # below stage 3, scripts call it on one rank
        assert engine.save_16bit_model(tmp_path / str(stage)) is True
        engine.save_16bit_model(tmp_path / str(stage), "model.safetensors")
    dist.barrier()
    assert_same(dict(torch.load(tmp_path / str(stage) / "pytorch_model.bin")), computed_with(engine))
    assert_same(safetensors.torch.load_file(tmp_path / str(stage) / "model.safetensors"), computed_with(engine))


def test_the_files_that_lightning_opens_give_the_stage_and_the_client_state(tmp_path):
    run_ranks(lambda: tiny_engine(config(2)).save_checkpoint(tmp_path, "checkpoint", {"epoch": 3}), 1)
    stage = torch.load(zero_to_fp32.get_optim_files(tmp_path / "checkpoint")[0])["optimizer_state_dict"]["zero_stage"]
    assert (stage, torch.load(zero_to_fp32.get_model_state_file(tmp_path / "checkpoint", stage))) == (2, {"epoch": 3})


@pytest.mark.slow
def test_quantised_weights_load_only_onto_the_same_scales(tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")

    def build(seed, base_seed):
        base = seeded(lambda: bitsandbytes.nn.Linear4bit(64, 64, compute_dtype=torch.float32).to("cpu"), base_seed)
        return start(
            torch.nn.Sequential(seeded(lambda: torch.nn.Linear(64, 64), seed), base.requires_grad_(False)), config(3)
        )

    def main():
        engine, other = build(0, 0), build(1, 0)
        engine.save_checkpoint(tmp_path)
        other.load_checkpoint(tmp_path)
        assert_same(other(torch.ones(2, 64)), engine(torch.ones(2, 64)))
        with pytest.raises(CheckpointError, match=r"1\.weight\.absmax differs"):
            build(0, 1).load_checkpoint(tmp_path)

    run_ranks(main)


def small_llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 61, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    settings = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(settings)


def next_token(model, rank, step):
    tokens = torch.arange(8)[None] + rank
    return model(input_ids=tokens, labels=tokens).loss


def test_from_pretrained_loads_what_export_writes(tmp_path):
    model = small_llama()
    model.model.norm.requires_grad_(False).weight.data.fill_(0.5)

    def main():
        engine = start(model, config(3), adamw)
        train(engine, range(1), next_token)
        engine.save_checkpoint(tmp_path / "saved")
        return masters(model)

    expected = run_ranks(main)[0]
    export(tmp_path / "saved", tmp_path / "out", max_shard_size="8KB")
    loaded, report = type(model).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert_same({name: param.detach() for name, param in loaded.named_parameters()}, expected)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
