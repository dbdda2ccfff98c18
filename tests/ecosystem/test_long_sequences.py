"""Unchanged Trainer, trl and accelerate scripts with split sequences log and save what they do under DDP."""

from unittest import mock

import accelerate
import datasets
import pytest
import torch
import transformers
import trl
from ecosystem import jobs

from truezero.errors import ConfigError

slow = pytest.mark.slow


def ulysses(deepspeed, ranks=2):
    """Two ranks that split their sequences take their two batches one after the other."""
    if not deepspeed:
        return {"gradient_accumulation_steps": 1, "average_tokens_across_devices": False}
    handler = accelerate.utils.DeepSpeedSequenceParallelConfig(sp_attn_implementation="sdpa")
    layout = {"sp_backend": "deepspeed", "sp_size": 2, "dp_shard_size": ranks // 2, "sp_handler": handler}
    return {"parallelism_config": accelerate.ParallelismConfig(**layout)}


def packed_rows(count):
    """The first token is no target. Older Trainers would count its label under DDP, but not under Ulysses."""
    positions, first = torch.tensor([0, 1, 2, 0, 1, 2, 3, 4]), torch.arange(8) == 0
    rows = jobs.token_rows(count)
    return [row | {"position_ids": positions, "labels": row["labels"].masked_fill(first, -100)} for row in rows]


def training(path, resume=None, ranks=2, **changes):
    def script(output, deepspeed):
        args = jobs.arguments(output, deepspeed, **ulysses(deepspeed, ranks) | changes)
        model = transformers.AutoModelForCausalLM.from_pretrained(path, use_cache=False)
        trainer = transformers.Trainer(model, args, train_dataset=packed_rows(6 * ranks), eval_dataset=packed_rows(7))
        trainer.train(resume_from_checkpoint=resume and str(resume))
        return jobs.outcome(trainer, output)

    return script


@pytest.mark.parametrize(("stage", "ranks"), [(3, 2), pytest.param(2, 4, marks=slow)])
def test_ulysses_with_packed_documents_evaluation_and_a_resume_in_the_second_epoch(tmp_path, stage, ranks):
    path = jobs.pretrained(tmp_path)
    changes = {"max_steps": 6, "save_strategy": "steps", "save_steps": 4, "eval_strategy": "steps", "eval_steps": 6}
    want = jobs.launch(script := training(path, ranks=ranks, **changes), tmp_path / "ddp", None, ranks)
    jobs.assert_same(jobs.launch(script, tmp_path / "split", jobs.config(stage), ranks), want)
    resumed = training(path, tmp_path / "split/checkpoint-4", ranks, **changes)
    jobs.assert_same(jobs.launch(resumed, tmp_path / "resumed", jobs.config(stage), ranks), want)


@slow
@pytest.mark.parametrize(
    "batches", [{}, {"padding_free": True, "max_length": None}, {"packing": True, "max_length": 21}]
)
def test_ulysses_with_sft(tmp_path, batches):
    path, trainer_class = jobs.pretrained(tmp_path), trl.SFTTrainer

    def script(output, deepspeed):
        args = jobs.arguments(output, deepspeed, trl.SFTConfig, **ulysses(deepspeed) | batches)
        data = datasets.Dataset.from_dict({"prompt": jobs.sentences(0), "completion": jobs.sentences(1)})
        trainer = trainer_class(path, args, train_dataset=data)
        trainer.train()
        return jobs.outcome(trainer, output, ("loss", "grad_norm"))

    jobs.assert_same_as_ddp(script, tmp_path, jobs.config(3))


@slow
def test_ulysses_in_an_accelerate_loop_updates_once_for_each_pair_of_batches(tmp_path):
    path = jobs.pretrained(tmp_path)

    def script(output, deepspeed):
        plugin = accelerate.DeepSpeedPlugin(hf_ds_config=deepspeed, gradient_accumulation_steps=2)
        accelerator = accelerate.Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=2, **ulysses(True))
        model = transformers.AutoModelForCausalLM.from_pretrained(path, use_cache=False).train()
        loader = torch.utils.data.DataLoader(packed_rows(8), batch_size=2)
        model, _, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
        updates = []
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch, labels=batch["shift_labels"]).loss / 2)
                model.module.state_dict()  # With no optimizer.step(), this shows that the script counts on the update.
                updates.append(model.global_steps)
        return updates, len(loader), batch["input_ids"].shape

    assert jobs.launch(script, tmp_path, jobs.config(2) | {"gradient_clipping": 1.0}) == [([0, 1, 1, 2], 4, (2, 4))] * 2


def assert_groups_act_as_ranks(script, folder, stage=3):
    """Four ranks in two groups against two ranks under DDP."""
    config = jobs.config(stage) | {"truezero": {"sequence_parallel": 2, "chunked_loss": 4, "tiled_mlp": 4}}
    want = jobs.launch(script, folder / "ddp", None, ranks=2)
    jobs.assert_same(jobs.launch(script, folder / "split", config, ranks=4)[::2], want)


@slow
def test_our_key_with_trainer_and_metrics_over_an_uneven_last_batch(tmp_path):
    path = jobs.pretrained(tmp_path)

    def script(output, deepspeed):
        changes = {"max_steps": -1, "num_train_epochs": 1, "eval_strategy": "epoch", "per_device_eval_batch_size": 2}
        changes["include_num_input_tokens_seen"] = True
        model = transformers.AutoModelForCausalLM.from_pretrained(path)
        trainer = transformers.Trainer(
            model,
            jobs.arguments(output, deepspeed, **changes),
            train_dataset=packed_rows(24),
            eval_dataset=packed_rows(7),
            compute_metrics=lambda found: {"checksum": found.label_ids.sum() + found.predictions.mean()},
        )
        trainer.train()
        counts = ("num_input_tokens_seen", "total_flos")
        return jobs.outcome(trainer, output, ("loss", "grad_norm", "eval_loss", "eval_checksum", *counts))

    assert_groups_act_as_ranks(script, tmp_path)


@slow
def test_our_key_with_dpo(tmp_path):
    path, trainer_class = jobs.pretrained(tmp_path), trl.DPOTrainer

    def script(output, deepspeed):
        texts = {key: jobs.sentences(seed) for seed, key in enumerate(["prompt", "chosen", "rejected"])}
        args = jobs.arguments(output, deepspeed, trl.DPOConfig)
        trainer = trainer_class(path, args=args, train_dataset=datasets.Dataset.from_dict(texts))
        trainer.train()
        return jobs.outcome(trainer, output, ("loss", "grad_norm", "rewards/margins"))

    assert_groups_act_as_ranks(script, tmp_path)


@slow
def test_our_key_divides_the_heads_of_distillation(tmp_path):
    path, trainer_class = jobs.pretrained(tmp_path), trl.DistillationTrainer
    function = trl.kernels.chunked_divergence.ChunkedDivergenceFunction

    def script(output, deepspeed):
        settings = {"max_completion_length": 4, "generation_kwargs": {"min_new_tokens": 4}}
        args = jobs.arguments(output, deepspeed, trl.DistillationConfig, **settings)
        transformers.set_seed(0)
        teacher = transformers.LlamaForCausalLM(jobs.model_config(hidden_size=24))
        data = datasets.Dataset.from_dict({"prompt": jobs.sentences(0)})
        trainer = trainer_class(path, teacher, args, data, processing_class=jobs.tokenizer())
        with mock.patch.object(function, "apply", wraps=function.apply) as apply:
            trainer.train()
        assert {len(call.args[0]) for call in apply.call_args_list} == {4 if deepspeed else 8}
        return jobs.outcome(trainer, output, ("loss", "grad_norm", "entropy"))

    assert_groups_act_as_ranks(script, tmp_path)


ONLINE = {
    "GRPO": {"num_generations": 2, "scale_rewards": "batch"},
    "GRPO with a prompt in two groups": {"num_generations": 8, "generation_batch_size": 8},
    "RLOO": {"num_generations": 2, "normalize_advantages": True},
}


@slow
@pytest.mark.parametrize("name", ONLINE)
def test_our_key_with_rewards_that_are_normalised_over_all_groups(tmp_path, name):
    path, trainer_class = jobs.pretrained(tmp_path), getattr(trl, f"{name[:4]}Trainer")

    def script(output, deepspeed):
        kind = getattr(trl, f"{name[:4]}Config")
        args = jobs.arguments(output, deepspeed, kind, max_completion_length=5, **ONLINE[name])
        data = datasets.Dataset.from_dict({"prompt": jobs.sentences(0)})

        def reward(completion_ids, **_):
            return [sum(ids) / 100 for ids in completion_ids]

        trainer = trainer_class(path, reward, args, train_dataset=data)
        trainer.train()
        return jobs.outcome(trainer, output, ("loss", "grad_norm", "reward", "reward_std", "num_tokens"))

    assert_groups_act_as_ranks(script, tmp_path)


@slow
def test_our_key_refuses_a_colocated_vllm(tmp_path):
    kind = trl.GRPOConfig

    def script(output, deepspeed):
        with pytest.raises(ConfigError, match='vllm_mode="server"'):
            jobs.arguments(output, deepspeed, kind, use_vllm=True, vllm_mode="colocate", num_generations=2)

    jobs.launch(script, tmp_path, jobs.config(2) | {"truezero": {"sequence_parallel": 2}})


def test_accelerate_takes_each_group_for_one_process(tmp_path):
    def script(output, deepspeed):
        accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=deepspeed))
        index = accelerator.process_index
        assert (index, accelerator.num_processes) == (torch.distributed.get_rank() // 2, 2)
        assert accelerator.is_main_process == (torch.distributed.get_rank() == 0)
        padded = accelerator.pad_across_processes(torch.ones(index + 1), pad_index=7)
        assert accelerator.gather(padded).tolist() == [1, 7, 1, 1]
        assert accelerator.reduce(torch.tensor(index + 3)) == 7
        with accelerator.split_between_processes(list("abcde")) as share:
            assert accelerate.utils.gather_object(share) == list("abcde")

    jobs.launch(script, tmp_path, jobs.config(2) | {"truezero": {"sequence_parallel": 2}}, ranks=4)
