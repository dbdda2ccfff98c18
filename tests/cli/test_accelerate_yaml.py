"""`truezero check` on the files of `accelerate config`."""

import json

import pytest
from typer.testing import CliRunner

from truezero.cli.app import app

FSDP = "distributed_type: FSDP\nmixed_precision: bf16\nnum_machines: 2\nnum_processes: 16\nfsdp_config:\n  "
CPU = {"device": "cpu"}


def check(folder, text, encoding="utf-8"):
    (folder / "a.yaml").write_bytes(text.encode(encoding))
    return CliRunner().invoke(app, ["check", str(folder / "a.yaml")], catch_exceptions=False)


def printed_config(result):
    return json.JSONDecoder().raw_decode(result.stdout, result.stdout.index("{"))[0]


@pytest.mark.parametrize(
    ("line", "zero"),
    [
        ("fsdp_reshard_after_forward: true", {"stage": 3}),
        ("fsdp_reshard_after_forward: false", {"stage": 2}),
        ("fsdp_sharding_strategy: 2", {"stage": 2}),
        ("fsdp_sharding_strategy: HYBRID_SHARD", {"stage": 3, "mics_shard_size": 8}),
        ("fsdp_offload_params: true", {"stage": 3, "offload_optimizer": CPU, "offload_param": CPU}),
        (
            "fsdp_version: 2\nparallelism_config:\n  parallelism_config_dp_replicate_size: 4",
            {"stage": 3, "mics_shard_size": 4},
        ),
    ],
)
def test_an_fsdp_file_gives_a_config_and_a_command(tmp_path, line, zero):
    result = check(tmp_path, FSDP + line)
    config = printed_config(result)
    config["zero_optimization"].pop("stage3_gather_16bit_weights_on_model_save", None)
    assert (result.exit_code, config["zero_optimization"], config["bf16"]) == (0, zero, {"enabled": True})
    assert (
        "--nnodes 2 --node-rank N --master-addr HOST --nproc-per-node 8 train.py --deepspeed ds_config.json --bf16"
        in result.stdout
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_ddp_file_as_windows_saves_it(tmp_path, encoding):
    result = check(tmp_path, "distributed_type: MULTI_GPU\r\nmixed_precision: no\r\nnum_processes: 4\r\n", encoding)
    assert printed_config(result)["zero_optimization"] == {"stage": 0}


def test_a_file_for_one_process_in_yaml_and_in_json(tmp_path):
    (tmp_path / "a.json").write_text('{"distributed_type": "NO"}')
    for result in check(tmp_path, "distributed_type: NO"), CliRunner().invoke(app, ["check", str(tmp_path / "a.json")]):
        assert printed_config(result)["zero_optimization"] == {"stage": 0}


def test_a_deepspeed_file_is_checked_key_by_key(tmp_path):
    start = "distributed_type: DEEPSPEED\ndeepspeed_config:\n  "
    result = check(tmp_path, start + "zero_stage: 3\n  offload_param_device: cpu\n  offload_optimizer_device: none")
    assert result.exit_code == 0 and "offload_param.device" in result.stdout and "truezero enable" in result.stdout
    (tmp_path / "ds.json").write_text('{"amp": {"enabled": true}}')
    result = check(tmp_path, start + f"deepspeed_config_file: {tmp_path / 'ds.json'}")
    assert result.exit_code == 1 and "Apex AMP" in result.stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: llama", "has no distributed_type"),
        ("distributed_type: [", "not valid YAML"),
        ("distributed_type: MEGATRON_LM", "replaces DeepSpeed, FSDP and DDP"),
        (FSDP + "fsdp_sharding_strategy: SHARD", "'SHARD' is none of"),
        (FSDP + "fsdp_version: 2\nparallelism_config:\n  parallelism_config_tp_size: 2", "no tensor parallelism"),
        ("distributed_type: FSDP\nnum_processes: many", "would not take"),
    ],
)
def test_a_file_that_cannot_be_translated(tmp_path, text, message):
    result = check(tmp_path, text)
    assert result.exit_code == 1 and message in result.stderr
