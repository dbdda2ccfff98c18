"""Tiny models, data and settings, and the comparison of a script under a DeepSpeed config with the same under DDP."""

import copy

import safetensors.torch
import torch
import transformers

from support.ranks import run_ranks

VOCABULARY = 61
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}


def model_config(**changes):
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return transformers.LlamaConfig(**(SIZES | tokens | {"num_attention_heads": 2, "initializer_range": 0.2} | changes))


def pretrained(folder, **changes):
    torch.manual_seed(1)
    transformers.LlamaForCausalLM(model_config(**changes)).save_pretrained(folder / "model")
    tokenizer().save_pretrained(folder / "model")
    return str(folder / "model")


def tokenizer():
    import tokenizers

    words = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, VOCABULARY))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def token_rows(count=64, seed=0, high=VOCABULARY):
    ids = torch.randint(3, high, (count, 8), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in ids]


def sentences(seed, count=32):
    """Of several lengths, so that ranks pad differently."""
    rows = token_rows(count, seed)
    return ["".join(f" w{id}" for id in row["input_ids"][: 3 + n % 5].tolist()) for n, row in enumerate(rows)]


def config(stage, **zero):
    """As such files are usually written for Trainer."""
    batch = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    zero = {"stage": stage, "reduce_bucket_size": "auto"} | zero
    if stage == 3:
        zero = {
            "stage3_prefetch_bucket_size": "auto",
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
            "stage3_gather_16bit_weights_on_model_save": True,
        } | zero
    return dict.fromkeys(batch, "auto") | {
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "zero_optimization": zero,
    }


def arguments(output, deepspeed, kind=None, **changes):
    settings = {
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "disable_tqdm": True,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "logging_steps": 1,
        "save_strategy": "no",
        "learning_rate": 1e-2,
        "weight_decay": 0.1,
        # Adam with a small epsilon would hide a wrong scale, and magnify rounding in gradients near zero.
        "adam_epsilon": 1e-2,
    }
    kind = kind or transformers.TrainingArguments
    return kind(output_dir=str(output), deepspeed=copy.deepcopy(deepspeed), **(settings | changes))


def saved_weights(folder):
    (path,) = folder.glob("*.safetensors")
    return safetensors.torch.load_file(path)


def outcome(trainer, output, keys=("loss", "grad_norm", "learning_rate", "eval_loss")):
    """What a finished Trainer logged and saves."""
    assert trainer.is_deepspeed_enabled == hasattr(trainer.model_wrapped, "zero_optimization_stage")
    trainer.save_model()
    torch.distributed.barrier()
    log = {key: [float(row[key]) for row in trainer.state.log_history if key in row] for key in keys}
    assert log["loss"]
    return {"log": log, "saved": saved_weights(output)}


def launch(script, output, deepspeed, ranks=2):
    """`script(output, deepspeed)` returns numbers, on every rank. gloo is the path that GPUs take."""
    return run_ranks(lambda: script(output, deepspeed), ranks)


def assert_same(got, want, tolerance=2e-5):
    torch.testing.assert_close(got, want, rtol=10 * tolerance, atol=tolerance)


def assert_same_as_ddp(script, folder, *configs, ranks=2):
    want = launch(script, folder / "ddp", None, ranks)
    for number, deepspeed in enumerate(configs):
        assert_same(launch(script, folder / f"zero{number}", deepspeed, ranks), want)
    return want
