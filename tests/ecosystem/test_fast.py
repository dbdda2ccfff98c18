"""Unchanged Trainer and trl scripts log and save under `fast` what they do under DDP, also after a resume."""

import functools
from unittest import mock

import datasets
import peft
import pytest
import torch
import transformers
import trl
from ecosystem import jobs

import truezero

slow = pytest.mark.slow
LORA = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
SAMPLING = {"num_generations": 4, "max_completion_length": 6, "beta": 0.1}
# These depend on the clock, or count from the resume on.
UNCOMPARED = ("time", "second", "mfu", "memory", "train_loss", "num_tokens")


def texts(*columns):
    """Rows of 2 to 24 words in each column."""
    chance = torch.Generator().manual_seed(0)
    rows = {name: torch.randint(3, jobs.VOCABULARY, (32, 24), generator=chance).tolist() for name in columns}
    cut = {name: [row[: 2 + row[0] ** 2 // 160] for row in each] for name, each in rows.items()}
    return datasets.Dataset.from_dict({name: ["".join(f" w{id}" for id in row) for row in cut[name]] for name in cut})


def reward(completion_ids, **_):
    return [sum(ids) / 100 for ids in completion_ids]


def plain_trainer(path, arguments):
    args, tokenizer = arguments(None, eval_strategy="steps", eval_steps=4), jobs.tokenizer()
    rows = [tokenizer(text) for text in texts("text")["text"]]
    return transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(path),
        args,
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=rows,
        eval_dataset=rows[:16],
        compute_metrics=lambda found: {"logits": found.predictions[found.label_ids != -100].mean()},
    )


def sft(path, arguments):
    return trl.SFTTrainer(path, arguments(trl.SFTConfig), train_dataset=texts("prompt", "completion"))


def dpo(path, arguments, adapter=None):
    data = texts("prompt", "chosen", "rejected")
    return trl.DPOTrainer(path, args=arguments(trl.DPOConfig), train_dataset=data, peft_config=adapter)


def kto(path, arguments):
    data = texts("prompt", "completion").add_column("label", [row % 3 > 0 for row in range(32)])
    return trl.KTOTrainer(path, args=arguments(trl.KTOConfig), train_dataset=data)


def reward_model(path, arguments):
    return trl.RewardTrainer(path, arguments(trl.RewardConfig), train_dataset=texts("prompt", "chosen", "rejected"))


def grpo(path, arguments):
    return trl.GRPOTrainer(path, reward, arguments(trl.GRPOConfig, **SAMPLING), train_dataset=texts("prompt"))


def rloo(path, arguments):
    return trl.RLOOTrainer(path, reward, arguments(trl.RLOOConfig, **SAMPLING), train_dataset=texts("prompt"))


def gkd(path, arguments):
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    def as_chat(row):
        return {"messages": [{"role": role, "content": row[role]} for role in ("user", "assistant")]}

    args, tokenizer = arguments(GKDConfig, max_new_tokens=6), jobs.tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    data = texts("user", "assistant").map(as_chat, remove_columns=["user", "assistant"])
    teacher = transformers.LlamaForCausalLM(jobs.model_config(hidden_size=24))
    return GKDTrainer(path, teacher, args, train_dataset=data, processing_class=tokenizer)


# Each with its stage. Below stage 3, ranks that generate fewer tokens draw as many random numbers as under DDP.
TRAINERS = {
    "DPO": (dpo, 3),
    "DPO with LoRA": (functools.partial(dpo, adapter=LORA), 2),
    "Trainer": (plain_trainer, 3),
    "SFT": (sft, 3),
    "KTO": (kto, 3),
    "reward": (reward_model, 3),
    "GRPO": (grpo, 2),
    "RLOO": (rloo, 2),
    "GKD": (gkd, 2),
}


def training(build, path, resume=None):
    def script(output, deepspeed):
        common = {"per_device_train_batch_size": 4, "save_strategy": "steps", "save_steps": 2}
        transformers.set_seed(0)
        trainer = build(path, functools.partial(jobs.arguments, output, deepspeed, **common))
        with mock.patch.object(truezero.log, "inform") as inform, mock.patch.object(truezero.log, "warn_once") as warn:
            trainer.train(resume_from_checkpoint=resume and str(resume))
        assert not warn.called, warn.call_args_list
        if deepspeed and not resume:
            (line,) = [call.args[0] for call in inform.call_args_list if "Tokens saved" in call.args[0]]
            assert int(line.partition(": ")[2].partition("%")[0]) >= 15, line
        keys = {key for row in trainer.state.log_history for key in row}
        return jobs.outcome(trainer, output, [key for key in keys if not any(word in key for word in UNCOMPARED)])

    return script


@pytest.mark.parametrize(
    ("name", "resumes"), [("DPO", False), *(pytest.param(name, True, marks=slow) for name in TRAINERS)]
)
def test_the_results_are_those_of_ddp(tmp_path, name, resumes):
    (build, stage), path = TRAINERS[name], jobs.pretrained(tmp_path)
    getattr(trl, f"{name[:4].strip()}Trainer", None)  # Imported before the ranks are forked.
    fast = jobs.config(stage) | {"truezero": {"fast": True}}
    want = jobs.assert_same_as_ddp(training(build, path), tmp_path, fast)
    assert all(want[0]["log"]["grad_norm"])
    if resumes:
        resumed = jobs.launch(training(build, path, tmp_path / "zero0/checkpoint-2"), tmp_path / "resumed", fast)
        if name in ("GRPO", "RLOO", "GKD"):  # Under DDP too, a resumed run samples other completions.
            want = jobs.launch(training(build, path, tmp_path / "ddp/checkpoint-2"), tmp_path / "ddp resumed", None)
        jobs.assert_same(resumed, want)
