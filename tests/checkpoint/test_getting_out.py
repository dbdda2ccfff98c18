"""From a checkpoint to an adapter, a tokenizer and optimizer state that need no truezero."""

import os
import runpy
import subprocess
import sys

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers

from scripts.optimizers import Lookahead
from support.checkpoints import FIXTURES
from support.pool import pooled
from support.ranks import run_ranks
from support.training import Stack, close, config, same_weights, seeded, start, train, train_plain
from truezero.cli.export import export
from truezero.compat import alias
from truezero.errors import CheckpointError

TOKENS = torch.arange(12).view(2, 6)
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(
        r=2, target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False
    ),
    "dora": lambda: peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=True),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


def base_model():
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": 20,
    }
    return seeded(lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)))


@pytest.mark.parametrize("kind", ADAPTERS)
@pooled
def test_a_peft_run_exports_an_adapter_that_peft_loads(tmp_path, kind):
    model = peft.get_peft_model(base_model(), ADAPTERS[kind]())
    if kind == "dora":
        model.get_input_embeddings().requires_grad_()
    engine = start(model, config(3))
    train(engine, range(2), lambda model, rank, step: model(input_ids=TOKENS + rank, labels=TOKENS).loss)
    engine.save_checkpoint(tmp_path / "run", exclude_frozen_parameters=True)
    want = engine(input_ids=TOKENS).logits.detach()
    if dist.get_rank() == 0:
        (tmp_path / "run" / "tokenizer.json").write_text("{}")
        export(tmp_path / "run", tmp_path / "out")
        close(peft.PeftModel.from_pretrained(base_model(), tmp_path / "out")(input_ids=TOKENS).logits, want)
        assert (tmp_path / "out" / "tokenizer.json").read_text() == "{}"


@pytest.mark.parametrize("exclude_frozen", [True, False])
@pooled(ranks=1)
def test_an_adapter_is_not_exported_over_its_base_model(tmp_path, exclude_frozen):
    base_model().save_pretrained(base := tmp_path / "base")
    before = {path: path.read_bytes() for path in base.iterdir()}
    engine = start(peft.get_peft_model(base_model(), ADAPTERS["lora"]()), config(2))
    engine.save_checkpoint(tmp_path / "run", exclude_frozen_parameters=exclude_frozen)
    with pytest.raises(CheckpointError, match="cannot replace a whole model"):
        export(tmp_path / "run", base)
    assert {path: path.read_bytes() for path in base.iterdir()} == before


def in_another_order(model):
    params = list(model.parameters())[::-1]
    return torch.optim.AdamW([{"params": params[1::2], "lr": 0.02}, {"params": params[::2]}], lr=0.01, eps=1e-4)


@pooled
def test_a_plain_optimizer_goes_on_from_the_exported_state(tmp_path):
    engine = start(seeded(Stack), config(3, stage3_param_persistence_threshold=20), in_another_order)
    train(engine, range(2)), engine.save_checkpoint(tmp_path / "run")
    export(tmp_path / "run", out := tmp_path / str(dist.get_rank()), optimizer=True)
    plain = Stack()
    plain.load_state_dict(safetensors.torch.load_file(out / "model.safetensors"))
    (optimizer := in_another_order(plain)).load_state_dict(torch.load(out / "optimizer.pt"))
    train(engine, [2, 3]), train_plain(plain, optimizer, [2, 3])
    same_weights(engine.module, plain)


@pooled(ranks=1)
def test_the_state_of_a_wrapping_optimizer_is_not_exported_in_part(tmp_path):
    engine = start(Stack(), config(2), lambda model: Lookahead(list(model.parameters())))
    train(engine, [0]), engine.save_checkpoint(tmp_path / "run")
    with pytest.raises(CheckpointError, match="Export without --optimizer"):
        export(tmp_path / "run", tmp_path / "out", optimizer=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("how", ["script", "module"])
def test_deepspeeds_commands_convert_a_checkpoint(tmp_path, how):
    def convert():
        start(seeded(Stack), config(3)).save_checkpoint(tmp_path / "run")
        os.chdir(tmp_path / "run")
        sys.argv[1:] = [".", "out"]
        sys.path.insert(0, str(alias.SITE))
        if how == "script":
            runpy.run_path("zero_to_fp32.py", run_name="__main__")
        else:
            runpy.run_module("deepspeed.utils.zero_to_fp32", run_name="__main__")

    run_ranks(convert, 1)
    close(torch.load(tmp_path / "run" / "out" / "pytorch_model.bin"), seeded(Stack).state_dict(), 0)


@pytest.mark.slow
def test_the_converter_names_a_folder_that_holds_no_checkpoint(tmp_path):
    alias.add_to_environment(env := dict(os.environ))
    command = [sys.executable, "-m", "deepspeed.utils.zero_to_fp32", str(tmp_path), str(tmp_path / "out")]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("error: ") and str(tmp_path) in done.stderr, done.stderr


def test_a_full_model_is_not_exported_over_an_adapter(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(CheckpointError, match="holds an adapter"):
        export(FIXTURES / "format1", tmp_path)
