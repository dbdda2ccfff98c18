import pytest
import torch
import transformers
from ecosystem import jobs

from support.ranks import run_ranks

slow = pytest.mark.slow


def load(path, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(path, **options)


def fine_tuning(path, resume=None, rows=64, **changes):
    def script(output, deepspeed):
        args = jobs.arguments(output, deepspeed, **changes)
        model = load(path)
        assert hasattr(model.lm_head.weight, "ds_id") == transformers.integrations.is_deepspeed_zero3_enabled()
        trainer = transformers.Trainer(
            model, args, train_dataset=jobs.token_rows(rows), eval_dataset=jobs.token_rows(7, 1)
        )
        trainer.train(resume_from_checkpoint=resume and str(resume))
        return jobs.outcome(trainer, output)

    return script


@pytest.mark.parametrize("tied", [pytest.param(False, marks=slow), True])
def test_stages_with_evaluation_and_a_short_last_window(tmp_path, tied):
    path = jobs.pretrained(tmp_path, tie_word_embeddings=tied)
    script = fine_tuning(path, rows=12, eval_strategy="steps", eval_steps=2, warmup_steps=1)
    jobs.assert_same_as_ddp(script, tmp_path, *(jobs.config(stage) for stage in (1, 2, 3)))


@slow
def test_optimizer_and_schedule_from_either_side(tmp_path):
    optimizer = {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")}
    auto = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
    scheduler = {"type": "WarmupDecayLR", "params": auto | {"warmup_type": "linear"}}
    path = jobs.pretrained(tmp_path)
    # The config's optimizer decays norms too, which Trainer's does not.
    settings = {"weight_decay": 0.0, "warmup_steps": 2, "max_steps": 5}

    def assert_trains_like(reference, name, config):
        got = jobs.launch(fine_tuning(path, **settings), tmp_path / name, config)
        want = jobs.launch(reference, tmp_path / f"{name} under ddp", None)
        for run in (*got, *want):
            del run["log"]["learning_rate"]  # Trainer reads it before its own step, but after the engine's
        jobs.assert_same(got, want)

    def with_that_schedule_by_hand(output, _):
        from deepspeed.runtime.lr_schedules import WarmupDecayLR

        model = load(path)
        adam = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-2, weight_decay=0.0)
        schedule = WarmupDecayLR(adam, 5, 0, 1e-2, 2, "linear")
        args = jobs.arguments(output, None, **settings)
        trainer = transformers.Trainer(model, args, train_dataset=jobs.token_rows(), optimizers=(adam, schedule))
        trainer.train()
        return jobs.outcome(trainer, output)

    assert_trains_like(fine_tuning(path, **settings), "optimizer", jobs.config(3) | {"optimizer": optimizer})
    assert_trains_like(with_that_schedule_by_hand, "schedule", jobs.config(2) | {"scheduler": scheduler})
    both = {"optimizer": optimizer, "scheduler": scheduler}
    assert_trains_like(with_that_schedule_by_hand, "both", jobs.config(3) | both)


@slow
def test_trainers_choices_replace_blocks_that_contradict_them(tmp_path):
    blocks = {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}, "scheduler": {"type": "WarmupLR"}}
    job = fine_tuning(jobs.pretrained(tmp_path), optim="sgd", lr_scheduler_type="cosine")
    jobs.assert_same_as_ddp(job, tmp_path, jobs.config(2) | blocks)


@slow
@pytest.mark.parametrize("optimizer", ["sgd", "adafactor"])
def test_other_optimizers(tmp_path, optimizer):
    jobs.assert_same_as_ddp(fine_tuning(jobs.pretrained(tmp_path), optim=optimizer), tmp_path, jobs.config(3))


@slow
def test_offload_where_accelerate_replaces_the_optimizer(tmp_path):
    offload = jobs.config(3, offload_optimizer={"device": "cpu"}, offload_param={"device": "cpu"})
    jobs.assert_same_as_ddp(fine_tuning(jobs.pretrained(tmp_path)), tmp_path, offload)


@slow
def test_from_config_under_zero_init(tmp_path):
    def script(output, deepspeed):
        args = jobs.arguments(output, deepspeed, max_steps=1, learning_rate=0.0)
        model = transformers.AutoModelForCausalLM.from_config(jobs.model_config())
        assert hasattr(model.lm_head.weight, "ds_id")
        trainer = transformers.Trainer(model, args, train_dataset=jobs.token_rows())
        trainer.train()
        return jobs.outcome(trainer, output)

    # transformers initialises in another order under stage 3, so DDP starts from the weights that this run drew.
    (drawn, _) = jobs.launch(script, tmp_path / "drawn", jobs.config(3))
    for name, weight in drawn["saved"].items():
        assert torch.equal(weight, torch.ones_like(weight)) if "norm" in name else 0.15 < weight.std() < 0.25, name
    want = jobs.launch(fine_tuning(tmp_path / "drawn", max_steps=1, learning_rate=0.0), tmp_path / "ddp", None)
    jobs.assert_same(drawn, want[0])


@slow
def test_a_new_head_on_a_pretrained_model(tmp_path):
    path = jobs.pretrained(tmp_path)
    rows = [row | {"labels": number % 3} for number, row in enumerate(jobs.token_rows())]

    def script(output, deepspeed):
        args = jobs.arguments(output, deepspeed)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(path, num_labels=3)
        import deepspeed

        with deepspeed.zero.GatheredParameters(model.score.weight, modifier_rank=0):
            assert 0.1 < model.score.weight.std() < 0.3
            model.score.weight.data.copy_(torch.linspace(-1, 1, 48).view(3, 16))
        trainer = transformers.Trainer(model, args, train_dataset=rows)
        trainer.train()
        return jobs.outcome(trainer, output)

    jobs.assert_same_as_ddp(script, tmp_path, jobs.config(3))


@pytest.mark.parametrize("tied", [pytest.param(False, marks=slow), pytest.param(True, marks=slow)])
def test_resize_token_embeddings(tmp_path, tied):
    path = jobs.pretrained(tmp_path, tie_word_embeddings=tied)

    def script(output, deepspeed):
        args = jobs.arguments(output, deepspeed)
        model = load(path)
        torch.manual_seed(0)
        model.resize_token_embeddings(70)
        trainer = transformers.Trainer(model, args, train_dataset=jobs.token_rows(high=70))
        trainer.train()
        return jobs.outcome(trainer, output)

    want = jobs.assert_same_as_ddp(script, tmp_path, jobs.config(3))
    assert want[0]["saved"]["model.embed_tokens.weight"].shape == (70, 16)


@slow
def test_evaluation_before_training_and_generation_after(tmp_path):
    path = jobs.pretrained(tmp_path)

    def script(output, deepspeed):
        args = jobs.arguments(output, deepspeed)
        trainer = transformers.Trainer(load(path), args, train_dataset=jobs.token_rows())
        before = trainer.evaluate(jobs.token_rows(7, 1))["eval_loss"]
        # accelerate would not wrap a model in DDP once it has prepared it for evaluation.
        model = trainer.model if deepspeed else load(path)
        trainer = transformers.Trainer(model, jobs.arguments(output, deepspeed), train_dataset=jobs.token_rows())
        trainer.train()
        prompt = jobs.token_rows(2, 2)[args.process_index]["input_ids"][None]
        generated = trainer.model.generate(prompt, max_new_tokens=3 + 2 * args.process_index, do_sample=False)
        logits = torch.as_tensor(trainer.predict(jobs.token_rows(7, 1)).predictions)
        return before, jobs.outcome(trainer, output), generated, logits

    jobs.assert_same_as_ddp(script, tmp_path, jobs.config(3))


@slow
def test_sequence_to_sequence_prediction_with_generation(tmp_path):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    t5 = transformers.T5Config(vocab_size=jobs.VOCABULARY, decoder_start_token_id=0, **sizes)
    torch.manual_seed(0)
    transformers.T5ForConditionalGeneration(t5).save_pretrained(tmp_path / "t5")

    def script(output, deepspeed):
        args = jobs.arguments(output, deepspeed, transformers.Seq2SeqTrainingArguments, predict_with_generate=True)
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "t5")
        trainer = transformers.Seq2SeqTrainer(model, args, train_dataset=jobs.token_rows())
        trainer.train()
        predictions = trainer.predict(jobs.token_rows(7, 1), max_new_tokens=4).predictions
        return jobs.outcome(trainer, output), torch.as_tensor(predictions)

    jobs.assert_same_as_ddp(script, tmp_path, jobs.config(3))


@slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(tmp_path, reentrant):
    settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    script = fine_tuning(jobs.pretrained(tmp_path, attention_dropout=0.1), **settings)
    jobs.assert_same_as_ddp(script, tmp_path, jobs.config(2), jobs.config(3))


@slow
@pytest.mark.parametrize("stage", [2, 3])
def test_torch_compile(tmp_path, stage):
    path = jobs.pretrained(tmp_path)
    compiled = fine_tuning(path, torch_compile=True, torch_compile_backend="aot_eager", gradient_checkpointing=True)

    def script(output, deepspeed):
        result = compiled(output, deepspeed)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
        return result

    want = jobs.launch(fine_tuning(path), tmp_path / "ddp", None)
    jobs.assert_same(jobs.launch(script, tmp_path / "compiled", jobs.config(stage)), want)


@slow
def test_bf16(tmp_path):
    path = jobs.pretrained(tmp_path)
    runs = [jobs.launch(fine_tuning(path, bf16=True), tmp_path / f"{s}", jobs.config(s))[0] for s in (1, 3)]
    assert {weight.dtype for weight in runs[1]["saved"].values()} == {torch.bfloat16}
    # Each of the few hundred operations behind a loss rounds to 8 bits.
    exact = jobs.launch(fine_tuning(path), tmp_path / "ddp", None)[0]
    for run in runs:
        torch.testing.assert_close(run["log"], exact["log"], rtol=2**-5, atol=0)


@pytest.mark.parametrize("stage", [pytest.param(1, marks=slow), pytest.param(2, marks=slow), 3])
def test_resume_and_best_model(tmp_path, stage):
    path = jobs.pretrained(tmp_path)
    # The worst loss counts as best, so that the model to restore is an early one.
    settings = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "max_steps": 6}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    want = jobs.assert_same_as_ddp(fine_tuning(path, **settings), tmp_path, jobs.config(stage))
    assert not torch.equal(
        *(run["lm_head.weight"] for run in (want[0]["saved"], jobs.saved_weights(tmp_path / "ddp/checkpoint-6")))
    )
    resumed = fine_tuning(path, resume=tmp_path / "zero0/checkpoint-2", **settings)
    jobs.assert_same(jobs.launch(resumed, tmp_path / "zero0", jobs.config(stage)), want)


@slow
def test_a_save_without_gathering_leaves_a_checkpoint_with_the_weights(tmp_path):
    path = jobs.pretrained(tmp_path)

    def script():
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        args = jobs.arguments(tmp_path / "zero", jobs.config(3, stage3_gather_16bit_weights_on_model_save=False))
        trainer = transformers.Trainer(load(path), args, train_dataset=jobs.token_rows())
        trainer.train()
        trainer.save_model()
        return dict(get_fp32_state_dict_from_zero_checkpoint(tmp_path / "zero"))

    jobs.assert_same(run_ranks(script)[0], jobs.launch(fine_tuning(path), tmp_path / "ddp", None)[0]["saved"])


@slow
def test_ranks_are_counted_on_cpu_without_use_cpu(tmp_path):
    path = jobs.pretrained(tmp_path)
    got = jobs.launch(fine_tuning(path, use_cpu=False), tmp_path / "zero", jobs.config(2))
    jobs.assert_same(got, jobs.launch(fine_tuning(path), tmp_path / "ddp", None))
