"""Unchanged Trainer and trl scripts with spread experts log and save what they do under DDP."""

import datasets
import peft
import pytest
import torch
import transformers
import trl
from ecosystem import jobs

pytestmark = pytest.mark.slow
LORA = peft.LoraConfig(
    r=2, target_modules=["q_proj"], target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
)


def pretrained(folder):
    """Its file has one tensor for each expert, which `from_pretrained` stacks."""
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "router_aux_loss_coef": 0.5}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    settings = transformers.Qwen3MoeConfig(**jobs.SIZES | experts | heads, pad_token_id=0, eos_token_id=2)
    torch.manual_seed(1)
    transformers.Qwen3MoeForCausalLM(settings).save_pretrained(folder / "model")
    jobs.tokenizer().save_pretrained(folder / "model")
    return str(folder / "model")


def spread(stage, size=2):
    return jobs.config(stage) | {"expert_parallel": {"enabled": True, "autoep_size": size}}


def training(path, adapter, resume=None):
    def script(output, deepspeed):
        changes = {"gradient_checkpointing": True, "save_strategy": "steps", "save_steps": 2}
        args = jobs.arguments(output, deepspeed, **changes, eval_strategy="steps", eval_steps=4)
        model = transformers.AutoModelForCausalLM.from_pretrained(path, output_router_logits=True)
        torch.manual_seed(0)
        model = peft.get_peft_model(model, adapter) if adapter else model
        trainer = transformers.Trainer(model, args, train_dataset=jobs.token_rows(), eval_dataset=jobs.token_rows(7))
        trainer.train(resume_from_checkpoint=resume and str(resume))
        return jobs.outcome(trainer, output)

    return script


@pytest.mark.parametrize("adapted", [True, False], ids=["lora", "full"])
def test_trainer_saves_resumes_with_another_size_and_matches_ddp(tmp_path, adapted):
    path, adapter = pretrained(tmp_path), LORA if adapted else None
    want = jobs.assert_same_as_ddp(training(path, adapter), tmp_path, spread(3), spread(2), ranks=4)
    resumed = training(path, adapter, tmp_path / "zero0/checkpoint-2")
    jobs.assert_same(jobs.launch(resumed, tmp_path / "resumed", spread(3, 4), ranks=4), want)


@pytest.mark.parametrize("stage", [2, 3])
def test_dpo_with_its_reference_model(tmp_path, stage):
    path, trainer_class = pretrained(tmp_path), trl.DPOTrainer

    def script(output, deepspeed):
        texts = {key: jobs.sentences(seed) for seed, key in enumerate(["prompt", "chosen", "rejected"])}
        args = jobs.arguments(output, deepspeed, trl.DPOConfig)
        trainer = trainer_class(path, args=args, train_dataset=datasets.Dataset.from_dict(texts))
        trainer.train()
        return jobs.outcome(trainer, output, ("loss", "grad_norm", "rewards/margins"))

    jobs.assert_same_as_ddp(script, tmp_path, spread(stage))


@pytest.mark.parametrize("stage", [2, 3])
def test_grpo(tmp_path, stage):
    path, trainer_class = pretrained(tmp_path), trl.GRPOTrainer

    def script(output, deepspeed):
        args = jobs.arguments(output, deepspeed, trl.GRPOConfig, num_generations=2, max_completion_length=9)

        def reward(completion_ids, **_):
            return [sum(ids) / 100 for ids in completion_ids]

        trainer = trainer_class(
            path, reward, args, train_dataset=datasets.Dataset.from_dict({"prompt": jobs.sentences(0)})
        )
        trainer.train()
        return jobs.outcome(trainer, output, ("loss", "grad_norm", "reward"))

    jobs.assert_same_as_ddp(script, tmp_path, spread(stage))
