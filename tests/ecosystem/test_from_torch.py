"""Trainer resumes an engine from the checkpoints that it has saved under DDP or FSDP2, and may evaluate first."""

import pickle
import shutil
import types

import peft
import pytest
import safetensors.torch
import torch
import transformers
from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils import save_fsdp_model, save_fsdp_optimizer
from ecosystem import jobs
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from support.ranks import run_ranks
from support.training import masters
from truezero.checkpoint import torch_files
from truezero.errors import CheckpointError

MIXTRAL = {"num_key_value_heads": 2, "num_local_experts": 3}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
MODELS = {
    "tied": lambda: transformers.LlamaForCausalLM(jobs.model_config(tie_word_embeddings=True)),
    # transformers saves these under other names and shapes.
    "experts": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**jobs.SIZES, **MIXTRAL, num_attention_heads=2)
    ),
    "scalar": lambda: with_a_scalar(MODELS["tied"]()),
    "lora": lambda: peft.get_peft_model(MODELS["tied"](), peft.LoraConfig(r=2, modules_to_save=["norm"])),
    "prompt": lambda: peft.get_peft_model(MODELS["tied"](), peft.PromptTuningConfig(**PROMPT)),
    "p-tuning": lambda: peft.get_peft_model(
        MODELS["tied"](), peft.PromptEncoderConfig(**PROMPT, encoder_hidden_size=4)
    ),
}


def with_a_scalar(model):
    model.scale = torch.nn.Parameter(torch.ones(()))
    model.lm_head.register_forward_hook(lambda _, __, logits: logits * model.scale)
    return model


def trainer_of(kind, output, deepspeed, **changes):
    transformers.set_seed(0)
    rows = 4 // torch.distributed.get_world_size()
    args = jobs.arguments(
        output, deepspeed, per_device_train_batch_size=rows, save_strategy="steps", save_steps=2, **changes
    )
    return transformers.Trainer(
        MODELS[kind](), args, train_dataset=jobs.token_rows(), eval_dataset=jobs.token_rows(8, 1)
    )


def job(kind, resume=None, **changes):
    def script(output, deepspeed):
        trainer = trainer_of(kind, output, deepspeed, **changes)
        trainer.train(resume_from_checkpoint=resume and str(resume))
        return jobs.outcome(trainer, output)

    return script


def as_fsdp2_saves_it(kind, folder, state_dict_type):
    """Trainer runs FSDP only on accelerators, so load DDP's checkpoint into FSDP2, and call what Trainer would."""
    trainer = trainer_of(kind, folder.parent, None)
    trainer._load_from_checkpoint(str(folder))
    model, plain = trainer.model, trainer.create_optimizer()
    plain.load_state_dict(torch.load(folder / "optimizer.pt"))
    names = {param: name for name, param in model.named_parameters()}
    groups = [group | {"params": [names[param] for param in group["params"]]} for group in plain.param_groups]
    state = {"state": {names[param]: each for param, each in plain.state.items()}, "param_groups": groups}
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(
        [group | {"params": list(map(model.get_parameter, group["params"]))} for group in groups]
    )
    set_optimizer_state_dict(model, optimizer, state, options=StateDictOptions(full_state_dict=True))
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=state_dict_type)
    accelerator = types.SimpleNamespace(num_processes=2, process_index=torch.distributed.get_rank())
    save_fsdp_model(plugin, accelerator, model, str(folder), adapter_only=True)
    save_fsdp_optimizer(plugin, accelerator, optimizer, model, str(folder))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "saver", "stage", "ranks"),
    [
        ("lora", "ddp", 3, 2),
        ("tied", "SHARDED_STATE_DICT", 3, 4),
        slow("scalar", "ddp", 2, 2),
        slow("prompt", "ddp", 3, 2),
        slow("experts", "ddp", 3, 2),
        slow("tied", "FULL_STATE_DICT", 1, 2),
        slow("lora", "SHARDED_STATE_DICT", 3, 2),
    ],
)
def test_a_resumed_run_ends_where_ddp_does(tmp_path, kind, saver, stage, ranks):
    want = jobs.launch(job(kind), tmp_path / "ddp", None)[0]
    folder = tmp_path / "ddp/checkpoint-2"
    torch.save({"scale": 8.0, "_growth_tracker": 2}, folder / "scaler.pt")  # As fp16 leaves it on a GPU.
    if saver != "ddp":
        run_ranks(lambda: as_fsdp2_saves_it(kind, folder, saver))
        for path in [*folder.glob("*.safetensors"), folder / "optimizer.pt"]:
            path.unlink()
    got = jobs.launch(job(kind, folder), tmp_path / "resumed", jobs.config(stage), ranks)[0]
    jobs.assert_same(got, want)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["paged_adamw_32bit", "adafactor"])
def test_the_state_of_other_optimizers_resumes(tmp_path, optimizer):
    want = jobs.launch(job("tied", optim=optimizer), tmp_path / "ddp", None)[0]
    resumed = job("tied", tmp_path / "ddp/checkpoint-2", optim=optimizer)
    jobs.assert_same(jobs.launch(resumed, tmp_path / "resumed", jobs.config(3))[0], want)


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer", "lost"), [("adamw_torch", "exp_avg_sq"), ("adafactor", "exp_avg_sq_row")])
def test_state_without_the_optimizers_tensors_is_refused_though_the_groups_fit(tmp_path, optimizer, lost):
    jobs.launch(job("tied", optim=optimizer), tmp_path / "ddp", None)
    saved = torch.load(path := tmp_path / "ddp/checkpoint-2/optimizer.pt")
    for state in saved["state"].values():
        state.pop(lost, None)
    torch.save(saved, path)
    with pytest.raises(AssertionError, match=r"CheckpointError: .*holds the state of another optimizer"):
        jobs.launch(job("tied", path.parent, optim=optimizer), tmp_path / "resumed", jobs.config(3))


@pytest.mark.slow
def test_what_does_not_fit_is_refused(tmp_path):
    jobs.launch(job("tied"), tmp_path / "ddp", None)
    whole = tmp_path / "ddp/checkpoint-2"
    for name in ("no optimizer", "cut", "lacking", "other", "no schedule"):
        shutil.copytree(whole, tmp_path / name)
    (tmp_path / "no optimizer/optimizer.pt").unlink()
    (tmp_path / "no schedule/scheduler.pt").unlink()
    (tmp_path / "cut/optimizer.pt").write_bytes((whole / "optimizer.pt").read_bytes()[:-100])
    weights = jobs.saved_weights(whole)
    del weights["model.norm.weight"]
    safetensors.torch.save_file(weights, tmp_path / "lacking/model.safetensors")
    state = torch.load(whole / "optimizer.pt")
    state["param_groups"][0]["max_coeff"] = 10.0
    torch.save(state, tmp_path / "other/optimizer.pt")
    own_optimizer = {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
    for folder, more, message in [
        (tmp_path / "no optimizer", {}, "save_only_model"),
        (tmp_path / "no schedule", {}, "scheduler.pt is missing"),
        (tmp_path / "cut", {}, "optimizer.pt is damaged"),
        (tmp_path / "lacking", {}, "lacks model.norm.weight"),
        (whole, own_optimizer, "remove the config's optimizer block"),
        (tmp_path / "other", {}, "another optimizer's"),
    ]:
        with pytest.raises(AssertionError, match=f"CheckpointError: .*{message}"):
            jobs.launch(job("tied", folder), tmp_path / "resumed", jobs.config(3) | more)


@pytest.mark.slow
def test_an_adapter_whose_weights_were_not_saved_is_refused(tmp_path):
    jobs.launch(job("p-tuning"), tmp_path / "ddp", None)
    with pytest.raises(AssertionError, match=r"CheckpointError: .*lacks .*prompt_encoder.default.mlp_head"):
        jobs.launch(job("p-tuning", tmp_path / "ddp/checkpoint-2"), tmp_path / "resumed", jobs.config(3))


def test_no_code_runs_from_the_metadata(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / ".metadata").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(CheckpointError, match="could run code"):
        torch_files.load_distributed(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_evaluating_before_and_between_two_trains_at_stage_3(tmp_path):
    def script(output, deepspeed):
        trainer = trainer_of("tied", output, deepspeed)
        losses = []
        if deepspeed:  # After this, Trainer would train without wrapping the model in DDP.
            trainer.evaluate()
        for _ in range(2):
            trainer.train()
            losses.append(trainer.evaluate()["eval_loss"])
        return losses, jobs.outcome(trainer, output, ("loss", "grad_norm"))

    jobs.assert_same_as_ddp(script, tmp_path, jobs.config(3))


def test_evaluating_first_keeps_the_configs_blocks_and_the_fp32_weights(tmp_path):
    schedule = {
        "type": "WarmupDecayLR",
        "params": {"total_num_steps": "auto", "warmup_max_lr": "auto", "warmup_num_steps": 2},
    }
    settings = jobs.config(3) | {"optimizer": {"type": "SGD", "params": {"lr": "auto"}}, "scheduler": schedule}

    def script(output, deepspeed):
        trainer = trainer_of("tied", output, deepspeed, warmup_steps=2, bf16=True)
        if output.name == "evaluated":
            trainer.evaluate()
        trainer.train()
        return masters(trainer.model)

    jobs.assert_same(*(jobs.launch(script, tmp_path / name, settings) for name in ("evaluated", "plain")), 0)
