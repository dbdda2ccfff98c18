import peft
import pytest
import torch
import transformers
from ecosystem import jobs

slow = pytest.mark.slow
TARGETS = {"r": 4, "target_modules": ["q_proj", "v_proj", "down_proj"]}


def adapted(path, adapter, **loading):
    model = transformers.AutoModelForCausalLM.from_pretrained(path, **loading)
    torch.manual_seed(0)
    return peft.get_peft_model(model, adapter)


def training(path, adapter, resume=None, callbacks=None, **changes):
    def script(output, deepspeed):
        args = jobs.arguments(output, deepspeed, **changes)
        model = adapted(path, adapter)
        counts = model.get_nb_trainable_parameters()
        trainer = transformers.Trainer(model, args, train_dataset=jobs.token_rows(), callbacks=callbacks)
        trainer.train(resume_from_checkpoint=resume and str(resume))
        result = jobs.outcome(trainer, output) | {"counts": counts}
        if deepspeed:  # Rank 0 has saved alone, and nothing stays gathered for that.
            statuses = {param.ds_status.name for param in model.parameters() if hasattr(param, "ds_id")}
            assert "AVAILABLE" not in statuses
        return result

    return script


def test_lora_with_modules_to_save_resumes_and_saves_a_small_complete_adapter(tmp_path):
    path, lora = jobs.pretrained(tmp_path), peft.LoraConfig(**TARGETS, modules_to_save=["lm_head"], lora_dropout=0.1)
    settings = {"gradient_checkpointing": True, "save_strategy": "steps", "save_steps": 2}
    want = jobs.assert_same_as_ddp(training(path, lora, **settings), tmp_path, jobs.config(3))
    assert sum(weight.numel() for weight in want[0]["saved"].values()) == want[0]["counts"][0]
    resumed = training(path, lora, resume=tmp_path / "zero0/checkpoint-2", **settings)
    jobs.assert_same(jobs.launch(resumed, tmp_path / "resumed", jobs.config(3)), want)


@slow
@pytest.mark.parametrize(
    "adapter",
    [
        peft.LoraConfig(**TARGETS, use_dora=True),
        peft.LoraConfig(**TARGETS, modules_to_save=["embed_tokens", "lm_head"]),
        peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["dora", "embeddings", "ia3", "prompt"],
)
def test_adapters(tmp_path, adapter):
    jobs.assert_same_as_ddp(training(jobs.pretrained(tmp_path), adapter), tmp_path, jobs.config(2), jobs.config(3))


@slow
def test_adalora_with_its_regulariser(tmp_path):
    adalora = peft.AdaLoraConfig(init_r=4, target_r=2, total_step=4, target_modules=["q_proj", "v_proj"])
    jobs.assert_same_as_ddp(training(jobs.pretrained(tmp_path), adalora), tmp_path, jobs.config(2), jobs.config(3))


@slow
@pytest.mark.parametrize("gathered", [True, False])
@pytest.mark.parametrize("stage", [2, 3])
def test_merging(tmp_path, stage, gathered):
    path, ids = jobs.pretrained(tmp_path), jobs.token_rows(1, 3)[0]["input_ids"][None]

    def script(output, settings):
        import deepspeed

        args = jobs.arguments(output, settings)
        model = adapted(path, peft.LoraConfig(**TARGETS))
        trainer = transformers.Trainer(model, args, train_dataset=jobs.token_rows())
        trainer.train()
        logits = []
        for change in (model.merge_adapter, model.unmerge_adapter, model.merge_and_unload):
            with deepspeed.zero.GatheredParameters(model.parameters(), modifier_rank=0, enabled=gathered):
                change()
            with torch.no_grad():
                logits.append(model(input_ids=ids).logits)
        jobs.assert_same(logits[1:], logits[:-1])
        with deepspeed.zero.GatheredParameters(model.parameters()):
            return logits, {name: param.detach().clone() for name, param in model.named_parameters()}

    jobs.assert_same_as_ddp(script, tmp_path, jobs.config(stage))


@slow
def test_a_saved_adapter_loads_under_stage_3(tmp_path):
    path = jobs.pretrained(tmp_path)
    jobs.launch(training(path, peft.LoraConfig(**TARGETS, modules_to_save=["lm_head"])), tmp_path / "adapter", None)

    def script(output, deepspeed):
        args = jobs.arguments(output, deepspeed)
        base = transformers.AutoModelForCausalLM.from_pretrained(path)
        model = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)
        trainer = transformers.Trainer(model, args, train_dataset=jobs.token_rows())
        trainer.train()
        return jobs.outcome(trainer, output)

    jobs.assert_same_as_ddp(script, tmp_path, jobs.config(3))
