"""`truezero export --merge` against peft's own `merge_and_unload`, and the exports of adapters and quantised models."""

import json
import shutil
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from support.checkpoints import FIXTURES
from support.pool import pooled
from support.training import close, config, on_ranks, seeded, start, train
from truezero.checkpoint import adapters
from truezero.checkpoint.merge import model as merge_model
from truezero.cli.export import export
from truezero.errors import CheckpointError, UsageError

TOKENS = torch.arange(12).view(2, 6)
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 20}
BASES = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, attention_bias=True),
    "tied": lambda: transformers.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "deep": lambda: transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 8}),
    "gpt2": lambda: transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=20),
    "mixtral": lambda: transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=3),
}
PATTERNS = {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"layers.1.self_attn.q_proj": 5}, "use_rslora": True}
VARIANTS = {
    "patterns": ("tied", {"target_modules": "all-linear"} | PATTERNS),
    "gpt2": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True}),
    "biases": ("llama", {"lora_bias": True, "bias": "all"}),
    "dora": ("llama", {"target_modules": ["q_proj", "embed_tokens"], "use_dora": True}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved head": ("tied", {"modules_to_save": ["lm_head", "norm"]}),
    "saved and tied": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": ("tied", {"trainable_token_indices": [1, 3]}),
    "experts": ("mixtral", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    "pissa": ("llama", {"init_lora_weights": "pissa"}),
}
QUANTIZED = {
    "4 bits": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "4 bits in fp32": {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.float32},
    "8 bits": {"load_in_8bit": True},
}


def pretrained(folder, kind="llama", quantized=None, dtype=torch.float32, seed=0):
    model = seeded(lambda: AutoModelForCausalLM.from_config(BASES[kind](), dtype=dtype), seed)
    model.save_pretrained(folder / "base", max_shard_size="40KB")  # Only rank 0 writes.
    dist.barrier()
    options = {"quantization_config": transformers.BitsAndBytesConfig(**QUANTIZED[quantized])} if quantized else {}
    return AutoModelForCausalLM.from_pretrained(folder / "base", **options)


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | settings)


def adapted(model, **settings):
    return as_if_trained(peft.get_peft_model(model, lora(**settings)))


def as_if_trained(model):
    for param in model.parameters():
        if param.requires_grad:
            param.data += 0.05 * torch.randn_like(param)
    return model


def save(model, folder, exclude=False, stage=2):
    start(model, config(stage)).save_checkpoint(folder / "run", exclude_frozen_parameters=exclude)


def merged(folder, **options):
    export(folder / "run", folder / "out", merge=True, **options)
    return loaded(folder / "out")


def loaded(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def logits(model):
    return model.eval()(input_ids=TOKENS).logits.detach()


def refused(folder, match, **options):
    with pytest.raises(CheckpointError, match=match):
        export(folder / "run", folder / "out", merge=True, **options)
    assert not list((folder / "out").glob("*"))


def tensor_names(folder):
    return {name for path in folder.glob("*.safetensors") for name in safetensors.torch.load_file(path)}


@pytest.mark.parametrize("frozen", ["saved", "excluded"])
@pytest.mark.parametrize("variant", VARIANTS)
@pooled(ranks=1)
def test_it_equals_pefts_merge(tmp_path, variant, frozen):
    kind, settings = VARIANTS[variant]
    model, twin = (seeded(lambda: adapted(pretrained(tmp_path, kind), **settings)) for _ in range(2))
    save(model, tmp_path, frozen == "excluded")
    if (variant, frozen) == ("pissa", "excluded"):
        return refused(tmp_path, "'pissa' changed the base weights")
    got = merged(tmp_path, max_shard_size="30KB")
    close(logits(got), logits(twin))
    close(got.state_dict(), (want := twin.merge_and_unload()).state_dict(), 1e-7)
    want.save_pretrained(tmp_path / "want")
    assert tensor_names(tmp_path / "out") == tensor_names(tmp_path / "want")
    return None


@pooled(ranks=3)
def test_a_run_at_stage_3(tmp_path):
    folder = tmp_path / str(dist.get_rank())
    engine = start(adapted(pretrained(tmp_path, "tied"), modules_to_save=["norm"]), config(3))
    train(engine, range(2), lambda model, rank, step: model(input_ids=TOKENS + rank, labels=TOKENS).loss)
    engine.save_checkpoint(tmp_path / "run", exclude_frozen_parameters=True)
    export(tmp_path / "run", folder / "out", merge=True)
    close(logits(got := loaded(folder / "out")), logits(engine.module))
    assert got.lm_head.weight is got.model.embed_tokens.weight
    assert (folder / "out/generation_config.json").exists()


@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
@pooled(ranks=1)
def test_an_adapter_on_one_of_two_tied_weights_unties_them(tmp_path, target):
    """peft adds it to both, and so changes what the model computes."""
    save(model := adapted(pretrained(tmp_path, "tied"), target_modules=[target]), tmp_path, exclude=True)
    close(logits(got := merged(tmp_path)), logits(model))
    assert not got.config.tie_word_embeddings


@pooled(ranks=1)
def test_a_16_bit_base_keeps_its_dtype_and_pefts_bits(tmp_path):
    def build():
        return adapted(pretrained(tmp_path, dtype=torch.bfloat16), modules_to_save=["lm_head"])

    save(seeded(build), tmp_path, exclude=True)
    close(merged(tmp_path).state_dict(), seeded(build).merge_and_unload().state_dict(), 0)
    assert merged(tmp_path, dtype="float16").dtype == torch.float16


@pooled(ranks=1)
def test_the_active_adapters_or_the_chosen_ones(tmp_path):
    model = adapted(pretrained(tmp_path), modules_to_save=["lm_head"])
    model.add_adapter("other", lora(target_modules=["q_proj", "k_proj"], r=3, init_lora_weights=False))
    model.base_model.model.model.layers[0].self_attn.q_proj.set_scale("other", 3)
    model.set_adapter("other")
    save(model, tmp_path)
    close(logits(merged(tmp_path)), logits(model))
    for names in (["default"], ["default", "other"]):
        model.base_model.set_adapter(names)
        close(logits(merged(tmp_path, adapter=names)), logits(model))
    with pytest.raises(CheckpointError, match="has: default, other"):
        merged(tmp_path, adapter=["third"])


@pytest.mark.parametrize("quantized", QUANTIZED)
@pooled(ranks=1)
def test_a_quantised_base_is_unpacked_or_taken_from_the_folder(tmp_path, quantized):
    save(seeded(lambda: adapted(pretrained(tmp_path, quantized=quantized))), tmp_path, stage=3)
    export(tmp_path / "run", tmp_path / "adapter")

    def want(base):
        return peft.PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload().state_dict()

    pretrained(tmp_path, quantized=quantized).save_pretrained(tmp_path / "packed")
    unpacked = want(pretrained(tmp_path, quantized=quantized).dequantize())
    close(merged(tmp_path).state_dict(), unpacked, 1e-7)
    close(merged(tmp_path, base=str(tmp_path / "packed")).state_dict(), unpacked, 1e-7)
    close(merged(tmp_path, base=str(tmp_path / "base")).state_dict(), want(pretrained(tmp_path)), 1e-7)


@pytest.mark.parametrize("quantized", QUANTIZED)
@pooled(ranks=1)
def test_a_quantised_model_without_an_adapter_stays_quantised(tmp_path, quantized):
    model = pretrained(tmp_path, quantized=quantized).requires_grad_(False)
    model.lm_head.requires_grad_()
    save(as_if_trained(model), tmp_path, stage=3)
    export(tmp_path / "run", tmp_path / "out")
    close(logits(loaded(tmp_path / "out")), logits(model))
    export(tmp_path / "run", tmp_path / "half", dtype="bfloat16")
    whole, half = (safetensors.torch.load_file(tmp_path / each / "model.safetensors") for each in ("out", "half"))
    assert all(
        half[name].view(torch.uint8).equal(whole[name].view(torch.uint8))
        for name in whole
        if "proj.weight" in name and "format" not in name
    )


@pooled(ranks=1)
def test_a_base_that_has_moved_is_named_or_found_in_the_hubs_cache(tmp_path):
    save(model := adapted(pretrained(tmp_path)), tmp_path, exclude=True)
    cached = tmp_path / "cache/models--some--model"
    shutil.move(tmp_path / "base", cached / "snapshots" / (commit := "a" * 40))
    (cached / "refs").mkdir(), (cached / "refs/main").write_text(commit)
    refused(tmp_path, "base is neither a model's folder nor in the Hub's cache. Give its folder as --base")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        close(logits(merged(tmp_path, base="some/model")), logits(model))


@pooled
def test_a_base_that_has_changed_since_the_run_is_merged_only_on_request(tmp_path):
    model = adapted(pretrained(tmp_path))
    start(model, config(3, precision="bf16")).save_checkpoint(tmp_path / "run", exclude_frozen_parameters=True)
    export(tmp_path / "run", tmp_path / f"before{dist.get_rank()}", merge=True)
    dist.barrier()
    pretrained(tmp_path, seed=1)
    if dist.get_rank() == 0:
        refused(tmp_path, "is not what the adapter was trained on")
        merged(tmp_path, base=str(tmp_path / "base"))


@pytest.mark.parametrize("stage", [2, 3])
@pooled(ranks=3)
def test_rows_that_the_script_has_edited_are_not_lost(tmp_path, stage):
    (base := pretrained(tmp_path)).get_input_embeddings().weight.data[17] = 0.01
    save(adapted(base), tmp_path, exclude=True, stage=stage)
    refused(tmp_path, "embed_tokens.weight in .* is not what the adapter was trained on")


def test_another_base_is_noticed_beside_saved_frozen_weights(tmp_path, capfd):
    def run():
        save(adapted(pretrained(tmp_path)), tmp_path)
        pretrained(tmp_path, seed=1)
        merged(tmp_path, base=str(tmp_path / "base"))

    on_ranks(run, 1)
    assert "is not what the adapter was trained on" in capfd.readouterr().err


@pooled(ranks=1)
def test_the_runs_stop_tokens_are_kept(tmp_path):
    (base := pretrained(tmp_path)).generation_config.update(eos_token_id=[2, 7], use_cache=False)
    save(adapted(base), tmp_path, exclude=True)
    settings = merged(tmp_path).generation_config
    assert settings.eos_token_id == [2, 7] and settings.use_cache is not False


@pooled(ranks=1)
def test_a_tokenizer_of_the_runs_goes_with_the_bases_processor(tmp_path):
    save(adapted(pretrained(tmp_path)), tmp_path, exclude=True)
    own = ["tokenizer.json", "additional_chat_templates/tools.jinja"]
    for folder, names in {"run": own, "base": ["tokenizer.json", "vocab.json", "preprocessor_config.json"]}.items():
        for path in (tmp_path / folder / name for name in names):
            path.parent.mkdir(exist_ok=True)
            path.write_text(folder)
    merged(tmp_path)
    assert [(tmp_path / "out" / name).read_text() for name in (*own, "preprocessor_config.json")] == [
        "run",
        "run",
        "base",
    ]
    assert not (tmp_path / "out/vocab.json").exists()


@pytest.mark.parametrize("frozen", ["saved", "excluded"])
@pytest.mark.parametrize("kind", ["llama", "tied"])
@pooled(ranks=1)
def test_an_adapter_has_the_embeddings_that_were_resized(tmp_path, kind, frozen):
    (base := pretrained(tmp_path, kind)).resize_token_embeddings(23, mean_resizing=False)
    save(model := adapted(base), tmp_path, frozen == "excluded")
    if frozen == "excluded":
        with pytest.raises(CheckpointError, match=r"The script resized \S*embed_tokens"):
            export(tmp_path / "run", tmp_path / "out")
        return
    export(tmp_path / "run", tmp_path / "out")
    (again := loaded(tmp_path / "base")).resize_token_embeddings(23, mean_resizing=False)
    close(logits(peft.PeftModel.from_pretrained(again, tmp_path / "out")), logits(model))


@pooled(ranks=2)
def test_an_8_bit_model_that_has_run_before_initialize(tmp_path):
    want = logits(model := seeded(lambda: adapted(pretrained(tmp_path, quantized="8 bits"))))
    close(logits(start(model, config(3)).module), want)


@pooled(ranks=1)
def test_a_base_of_pickles(tmp_path):
    torch.save((base := pretrained(tmp_path, "tied")).state_dict(), tmp_path / "base/pytorch_model.bin")
    for path in (tmp_path / "base").glob("*.safetensors*"):
        path.unlink()
    save(model := adapted(base), tmp_path, exclude=True)
    close(logits(merged(tmp_path)), logits(model))


@pytest.mark.parametrize("frozen", ["saved", "excluded"])
@pooled(ranks=1)
def test_a_larger_vocabulary(tmp_path, frozen):
    (base := pretrained(tmp_path)).resize_token_embeddings(23)
    save(model := adapted(base), tmp_path, frozen == "excluded")
    if frozen == "excluded":
        refused(tmp_path, r"embed_tokens.weight has the shape \(20, 32\)")
    else:
        close(logits(merged(tmp_path)), logits(model))


@pooled(ranks=1)
def test_a_checkpoint_that_does_not_describe_its_adapter(tmp_path):
    """As those of DeepSpeed and of format 1. Trainer keeps peft's config beside them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adapters, "describe", lambda model: {})
        save(model := adapted(pretrained(tmp_path), **PATTERNS), tmp_path, exclude=True)
    refused(tmp_path, "Put the adapter's config at")
    export(tmp_path / "run", tmp_path / "tensors")
    assert [path.name for path in (tmp_path / "tensors").iterdir()] == ["state_dict.safetensors"]
    model.peft_config["default"].save_pretrained(tmp_path / "run")
    path = tmp_path / "run/adapter_config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    close(logits(merged(tmp_path)), logits(model))


def with_another_head(base):
    model = adapted(base)
    model.base_model.model.value_head = torch.nn.Linear(2, 2)
    return model


def merged_early(base):
    (model := adapted(base)).merge_adapter()
    return model


def diverged(base):
    model = adapted(base)
    model.base_model.model.model.layers[1].self_attn.v_proj.lora_B["default"].weight.data[0] = torch.inf
    return model


REFUSALS = {
    "is PROMPT_TUNING": lambda base: peft.get_peft_model(
        base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ),
    "has alora_invocation_tokens": lambda base: adapted(base, task_type="CAUSAL_LM", alora_invocation_tokens=[1]),
    "has layer_replication": lambda base: adapted(base, layer_replication=[(0, 2), (1, 2)]),
    "the base layer has no bias": lambda base: adapted(base, target_modules=["up_proj"], lora_bias=True),
    "value_head.weight was saved": with_another_head,
    "was merged at the save": merged_early,
    "v_proj.weight is not finite": diverged,
}


@pytest.mark.parametrize("reason", REFUSALS)
@pooled(ranks=1)
def test_what_cannot_be_merged_is_refused(tmp_path, reason):
    save(REFUSALS[reason](pretrained(tmp_path)), tmp_path)
    refused(tmp_path, reason)


@pooled(ranks=1)
def test_neither_the_base_nor_an_adapter_is_replaced(tmp_path):
    save(adapted(pretrained(tmp_path)), tmp_path)
    export(tmp_path / "run", tmp_path / "adapter")
    assert {path.name for path in (tmp_path / "adapter").iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
    }
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["r"] == 2
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for folder, reason in (("base", "holds the base model"), ("adapter", "holds an adapter")):
        with pytest.raises(CheckpointError, match=reason):
            export(tmp_path / "run", tmp_path / folder, merge=True)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_options_that_do_not_fit(tmp_path):
    with pytest.raises(CheckpointError, match="Export it without --merge"):
        export(FIXTURES / "format2", tmp_path, merge=True)
    with pytest.raises(UsageError, match="Add --merge"):
        export(FIXTURES / "format2", tmp_path, base="model")
    with pytest.raises(UsageError, match="Leave out"):
        export(FIXTURES / "format2", tmp_path, merge=True, optimizer=True)


class PeakBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_cpu and result.is_floating_point():
            self.live = {storage: size for storage, size in self.live.items() if not storage.expired()}
            self.live[StorageWeakRef(result.untyped_storage())] = result.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self.live.values()))
        return result


@pooled(ranks=1)
def test_it_holds_a_few_weights_at_a_time(tmp_path):
    save(adapted(pretrained(tmp_path, "deep"), target_modules="all-linear"), tmp_path)
    with PeakBytes() as memory:
        export(tmp_path / "run", tmp_path / "out", merge=True)
    largest = 4 * SIZES["hidden_size"] * SIZES["intermediate_size"]
    assert largest < memory.peak < 4 * largest


@pooled(ranks=1)
def test_the_model_is_not_walked_again_for_each_tensor(tmp_path):
    save(adapted(pretrained(tmp_path, "deep")), tmp_path)
    with mock.patch.object(merge_model, "revert_weight_conversion", wraps=merge_model.revert_weight_conversion) as walk:
        export(tmp_path / "run", tmp_path / "out", merge=True)
    assert walk.call_count == 1
