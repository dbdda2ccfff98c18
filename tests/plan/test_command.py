import json
import re

import pytest
import transformers
from typer.testing import CliRunner

from truezero.cli.app import app
from truezero.config import load_settings
from truezero.errors import ConfigError, UsageError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """2.1 billion parameters in two blocks: 34 GB of training state, if any of it were allocated."""
    folder = tmp_path_factory.mktemp("model [a]")
    shape = {"hidden_size": 8192, "intermediate_size": 21504, "num_hidden_layers": 2, "num_attention_heads": 64}
    transformers.LlamaConfig(**shape, architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    return folder


def plan(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False)


def row(output, name):
    return re.search(rf"^{name}  +(.*)", output, re.MULTILINE)[1].split()


@pytest.mark.parametrize(
    ("ranks", "memory", "fastest"), [(8, "80GB", "stage [12] "), (1, "24 GiB", "stage ., optimizer on cpu")]
)
def test_recommends_a_config_that_loads(folder, ranks, memory, fastest):
    result = plan(folder, "--ranks", ranks, "--memory", memory)
    assert result.exit_code == 0
    assert "2,118,164,480 parameters" in result.stdout
    assert re.search(f"Fastest that fits: {fastest}", result.stdout)
    assert load_settings(json.loads(result.stdout.splitlines()[-1])).zero.stage > 0
    per_copy = 4 * 2.118 / ranks
    assert list(map(float, row(result.stdout, "stage 3")[:3])) == pytest.approx(
        [per_copy, per_copy, 2 * per_copy], 0.01
    )


@pytest.mark.parametrize(
    ("budget", "told"), [("90%", r"spends .*keep weights gathered \(100%\)"), ("1GB", r"is [\d.]+ GB over it")]
)
def test_tells_what_a_budget_is_spent_on(folder, budget, told):
    assert re.search(told, plan(folder, "--ranks", 8, "--memory-budget", budget, "--link", "20GB").stdout)


def test_a_config_sets_the_precision_and_the_optimizer_and_gets_a_row(folder, tmp_path):
    (tmp_path / "config.json").write_text(
        '{"optimizer": {"type": "SGD", "params": {"lr": "auto"}}, "train_batch_size": "auto",'
        ' "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},}'
    )
    result = plan(folder, "--ranks", 2, "--config", tmp_path / "config.json", "--memory", "1GB")
    weights, gradients, optimizer, *_, host, _, _ = row(result.stdout, "your config")
    assert (weights, gradients, optimizer, host) == ("8.47", "-", "-", "8.47")
    assert result.exit_code == 1 and "Nothing fits" in result.stdout


def test_a_model_that_does_not_take_tokens_is_planned_without_activations(tmp_path):
    transformers.ViTConfig(num_hidden_layers=1).save_pretrained(tmp_path)
    result = plan(tmp_path, "--ranks", 2)
    assert result.exit_code == 0 and "Activations are not counted" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "size"), [(4096, 8), (200_000, 1)])
def test_a_mixture_is_spread_unless_its_tokens_outweigh_its_experts(tmp_path, tokens, size):
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
    transformers.Qwen3MoeConfig(**sizes, num_hidden_layers=2, vocab_size=1000).save_pretrained(tmp_path)
    result = plan(tmp_path, "--ranks", 8, "--tokens", tokens, "--memory", "1TB")
    assert load_settings(json.loads(result.stdout.splitlines()[-1])).expert_ranks == size
    assert re.search(r"Sent at stage 3.* with none, .* with 2, .* with 4, .* with 8\.", result.stdout)


@pytest.mark.slow
def test_a_mixture_in_fp32_has_its_activations_counted(tmp_path):
    transformers.MixtralConfig(num_hidden_layers=1).save_pretrained(tmp_path)
    (tmp_path / "fp32.json").write_text('{"zero_optimization": {"stage": 3}}')
    result = plan(tmp_path, "--ranks", 4, "--config", tmp_path / "fp32.json")
    assert float(row(result.stdout, "your config")[4]) > float(row(result.stdout, "stage 3, experts over 4")[4]) > 0


def test_bad_input_is_named(folder, tmp_path):
    for size in ("80", "lots", "0GB", "-1GB"):
        with pytest.raises(UsageError, match="such as 80GB"):
            plan(folder, "--ranks", 8, "--memory", size)
    with pytest.raises(UsageError, match="Cannot read a model's config"):
        plan(tmp_path, "--ranks", 8)
    (tmp_path / "batch.json").write_text('{"train_batch_size": 12}')
    with pytest.raises(ConfigError, match="train_batch_size is 12"):
        plan(folder, "--ranks", 8, "--config", tmp_path / "batch.json")
    assert plan(folder, "--ranks", 0).exit_code == 2


def test_a_config_that_names_a_gpus_kernel_or_cannot_be_built(tmp_path):
    shape = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 1, "vocab_size": 50}
    (tmp_path / "config.json").write_text(json.dumps(shape | {"attn_implementation": "flash_attention_2"}))
    assert plan(tmp_path, "--ranks", 2).exit_code == 0
    (tmp_path / "config.json").write_text(json.dumps(shape | {"pad_token_id": 99}))
    with pytest.raises(UsageError, match="Cannot build a model"):
        plan(tmp_path, "--ranks", 2)


def test_tells_the_longest_sequence_and_counts_the_settings_that_it_needs(folder):
    told = plan(folder, "--ranks", 8).stdout.partition("Longest sequence that fits")[2]
    lengths = [int(number.replace(",", "")) for number in re.findall(r"([\d,]+)  with", told)]
    assert len(lengths) == 4 and lengths == sorted(set(lengths)) and lengths[3] == 8 * lengths[2]
    result = plan(folder, "--ranks", 8, "--tokens", lengths[1] * 9 // 10, "--memory-budget", "90%")
    recommended = json.loads(result.stdout.splitlines()[-1])["truezero"]
    assert recommended == {"chunked_loss": True, "tiled_mlp": True, "memory_budget": "90%"}
