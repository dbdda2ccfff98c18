"""`truezero plan` for LoRA, QLoRA and a reference model: the command, and its estimates beside the real engine."""

import json
import re
import runpy
from pathlib import Path

import peft
import pytest
import torch
import transformers
from typer.testing import CliRunner

import truezero
from support.ranks import run_ranks
from truezero.cli.app import app
from truezero.config import load_settings
from truezero.errors import UsageError
from truezero.features.memory.estimate import estimate
from truezero.features.memory.job import load_job
from truezero.features.memory.tracing import traces_of

simulation = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "simulate.py"))
# The linear layers of two blocks, the embedding with the head, and LoRA of rank 1 on all those layers.
LINEAR, OUTER, LORA = 2 * (4 * 8192**2 + 3 * 8192 * 21504), 2 * 32000 * 8192, 2 * (8 * 8192 + 3 * (8192 + 21504))
IDS = torch.zeros(1, 64, dtype=torch.long)
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def model_in(folder, **more):
    shape = {"hidden_size": 8192, "intermediate_size": 21504, "num_hidden_layers": 2, "num_attention_heads": 64}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **shape, **more}))
    return folder


def plan(model, *options):
    return CliRunner().invoke(app, ["plan", str(model), "--ranks", "4", *options], catch_exceptions=False).stdout


def weights(output, name):
    return float(re.search(rf"^{name}  +(\S+)", output, re.MULTILINE)[1]) * 1e9


def test_a_quantised_model_is_whole_below_stage_3_and_needs_no_offload(tmp_path):
    output = plan(model_in(tmp_path, quantization_config=NF4), "--memory", "8GB")
    whole = LINEAR * 4.5 / 8 + 2 * OUTER
    assert (weights(output, "stage 2"), weights(output, "stage 3")) == pytest.approx((whole, whole / 4), rel=0.04)
    assert f"LoRA of rank 16 trains {16 * LORA:,}" in output and "Activations are not counted" not in output
    assert "offload" not in output.splitlines()[-1]


@pytest.mark.parametrize(
    ("options", "bits"), [("", 16), ("--load-in-8bit", 8), ("--load-in-4bit --double-quant --memory-budget 90%", 4.13)]
)
def test_the_options_for_lora_and_qlora(tmp_path, options, bits):
    output = plan(model_in(tmp_path), "--lora-r", "2", "--lora-target-modules", "q_proj,v_proj", *options.split())
    assert weights(output, "stage 2") == pytest.approx(LINEAR * bits / 8 + 2 * OUTER, rel=0.005)
    assert f"LoRA of rank 2 trains {2 * 2 * 4 * 8192:,}" in output


def test_an_adapter_is_planned_on_its_base(tmp_path):
    base = str(model_in(tmp_path / "base", quantization_config=NF4))
    options = {"modules_to_save": ["lm_head"], "init_lora_weights": "pissa", "inference_mode": True}
    adapter = peft.LoraConfig(r=4, target_modules="all-linear", base_model_name_or_path=base, **options)
    adapter.save_pretrained(tmp_path / "adapter")
    output = plan(tmp_path / "adapter")
    assert f"{LINEAR:,} of the parameters are in 4 bits" in output and f"trains {4 * LORA + OUTER // 2:,}" in output


def test_a_reward_models_adapter_has_no_head_for_the_vocabulary(tmp_path):
    base = str(model_in(tmp_path / "base", architectures=["LlamaForCausalLM"]))
    peft.LoraConfig(task_type="SEQ_CLS", base_model_name_or_path=base).save_pretrained(tmp_path / "adapter")
    output = plan(tmp_path / "adapter", "--memory-budget", "90%")
    assert output.startswith("LlamaForSequenceClassification") and "Activations are not counted" not in output
    assert json.loads(output.splitlines()[-1])["truezero"]["memory_budget"] == "90%"


def test_a_reference_model_is_sharded_at_stage_3_and_lora_needs_none(tmp_path):
    alone, both = plan(model_in(tmp_path)), plan(tmp_path, "--reference")
    added = [weights(both, name) - weights(alone, name) for name in ("stage 2", "stage 3")]
    assert added == pytest.approx([2 * (LINEAR + OUTER), (LINEAR + OUTER) / 2], rel=0.02)
    assert load_job(str(tmp_path), lora_rank=8, has_reference=True).reference is None


@pytest.mark.parametrize(
    ("block", "options", "told"),
    [
        ({"quant_method": "gptq", "bits": 4}, "", "quantised with gptq"),
        ({"bits": 4}, "", "neither load_in_4bit nor load_in_8bit"),
        (NF4 | {"bnb_4bit_quant_storage": "int3"}, "", "bnb_4bit_quant_storage"),
        (NF4, "--load-in-8bit", "4 bits already. Leave out --load-in-8bit"),
        (None, "--load-in-4bit --load-in-8bit", "exclude each other"),
        (None, "--double-quant", "only with --load-in-4bit"),
        (None, "--lora-target-modules q_proj,vproj", "names 'vproj'.* some of .*v_proj"),
        (None, "--lora-target-modules mlp", "Choose its target modules from down_proj"),
    ],
)
def test_what_cannot_be_planned_is_named(tmp_path, block, options, told):
    with pytest.raises(UsageError, match=told):
        plan(model_in(tmp_path, **{"quantization_config": block} if block else {}), *options.split())


@pytest.mark.parametrize(
    ("text", "options", "told"),
    [
        ("{", "", "Cannot read the adapter_config.json"),
        ('{"peft_type": "LORA"}', "", "Set base_model_name_or_path"),
        ('{"peft_type": "LORA", "base_model_name_or_path": "/no/such/base"}', "", "'/no/such/base', the base model of"),
        ('{"peft_type": "LORA", "base_model_name_or_path": "/base"}', "--lora-r 8", "an adapter already"),
        ('{"peft_type": "PROMPT_TUNING"}', "", "the PROMPT_TUNING adapter"),
    ],
)
def test_a_bad_adapter_is_named(tmp_path, text, options, told):
    (tmp_path / "adapter_config.json").write_text(text)
    with pytest.raises(UsageError, match=told):
        plan(tmp_path, *options.split())


def small_llama(folder):
    shape = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, vocab_size=300, use_cache=False))
    model.save_pretrained(folder)
    return folder


def config_of(stage, **zero):
    limits = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 1, "reduce_bucket_size": 10**5}
    zero = {"stage": stage, **limits, "stage3_param_persistence_threshold": 1000, **zero}
    return {"optimizer": {"type": "AdamW"}, "zero_optimization": zero}


def compare(job, config, build, loss_of):
    """The estimate must match the allocator's record of the real engine, as one rank of four."""

    def run():
        simulation["pretend_to_be_one_of"](4)
        return simulation["measured"](build, config, loss_of)

    [(state, peak, sent)] = run_ranks(run, 1)
    settings = load_settings(config)
    planned = estimate(
        job.model, settings, 4, traces_of(job.traced, settings, IDS.numel())[False], reference=job.reference
    )
    if not settings.zero.max_reuse_distance:  # Otherwise the record has gathered weights too.
        assert planned.weights + planned.gradients + planned.optimizer == pytest.approx(state, rel=0.05)
    assert planned.peak == pytest.approx(peak, rel=0.15)
    assert planned.sent == pytest.approx(sent, rel=0.1)


QUANTIZED = {
    "4 bits": NF4,
    "4 bits, double": NF4 | {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"},
    "8 bits": {"load_in_8bit": True, "llm_int8_skip_modules": ["lm_head", "o_proj"]},
}


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("kind", QUANTIZED)
def test_qlora_beside_the_engine(tmp_path, kind, stage):
    quantization = transformers.BitsAndBytesConfig(**QUANTIZED[kind])

    def build():
        """Quantises as it loads, since the record would count the mapped file of a quantised model."""
        with truezero.zero.init.suspended():
            model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=quantization)
            peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
        return model.train()

    saved = transformers.AutoConfig.from_pretrained(small_llama(tmp_path))
    saved.quantization_config = quantization
    saved.save_pretrained(tmp_path / "quantized")
    job = load_job(str(tmp_path / "quantized"), lora_rank=4)
    compare(job, config_of(stage), build, lambda engine: engine(input_ids=IDS, labels=IDS).loss)


@pytest.mark.parametrize(("stage", "reuse"), [(2, 0), (3, 0), (3, 10**9)])
def test_a_reference_model_beside_the_engine(tmp_path, stage, reuse):
    config, references = config_of(stage, stage3_max_reuse_distance=reuse), []

    def build():
        with truezero.zero.init.suspended():
            policy, frozen = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(2))
            zero = config["zero_optimization"] | {"stage": 3 if stage == 3 else 0}  # As trl prepares it.
            references.append(truezero.initialize(model=frozen, config={"zero_optimization": zero})[0].eval())
        return policy.train()

    def loss_of(engine):
        with torch.no_grad():
            references[0](input_ids=IDS)
        return engine(input_ids=IDS, labels=IDS).loss

    compare(load_job(str(small_llama(tmp_path)), has_reference=True), config, build, loss_of)
