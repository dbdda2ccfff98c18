import json
import os
import shutil

import pytest
import safetensors.torch
import torch
import typer
from typer.testing import CliRunner

from support.checkpoints import DEEPSPEED_FIXTURES, Tiny, assert_same, flip_byte, write_tensors
from support.ranks import run_ranks
from truezero.cli.export import export
from truezero.errors import CheckpointError, UsageError
from truezero.utils import zero_to_fp32


def expected_weights(fixture):
    tensors = safetensors.torch.load_file(fixture / "expected.safetensors")
    return {key.removeprefix("weight/"): value for key, value in tensors.items() if key.startswith("weight/")}


def exported(out):
    return {name: t for path in out.glob("*.safetensors") for name, t in safetensors.torch.load_file(path).items()}


@pytest.mark.parametrize("fixture", DEEPSPEED_FIXTURES, ids=lambda path: path.name)
def test_the_command_exports_tied_and_frozen_weights_and_buffers(fixture, tmp_path):
    app = typer.Typer()
    app.command()(export)
    result = CliRunner().invoke(app, [str(fixture), str(tmp_path / "[out]"), "--dtype", "fp32"])
    assert result.exit_code == 0 and "Wrote 13 tensors" in result.output and "no config.json" in result.output
    assert_same(exported(tmp_path / "[out]"), expected_weights(fixture))


def test_dtype_casts_weights_but_not_buffers_and_goes_into_the_config(tmp_path):
    source = shutil.copytree(DEEPSPEED_FIXTURES[0], tmp_path / "source")
    (source / "config.json").write_text('{"model_type": "tiny", "torch_dtype": "float32"}')
    export(source, tmp_path / "out", dtype="bfloat16")
    want = expected_weights(source)
    want |= {name: value.bfloat16() for name, value in want.items() if name not in ("scale", "calls")}
    assert_same(exported(tmp_path / "out"), want)
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == {"model_type": "tiny", "dtype": "bfloat16"}


def test_shards_have_an_index_and_a_later_export_leaves_none_behind(tmp_path):
    export(DEEPSPEED_FIXTURES[0], tmp_path, max_shard_size="2KB")
    weight_map = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(weight_map.values())) > 2
    got = {name: safetensors.torch.load_file(tmp_path / file)[name] for name, file in weight_map.items()}
    assert_same(got, expected_weights(DEEPSPEED_FIXTURES[0]))
    export(DEEPSPEED_FIXTURES[0], tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_an_export_without_frozen_weights_replaces_its_like_but_no_whole_model(tmp_path):
    export(DEEPSPEED_FIXTURES[0], tmp_path / "whole")
    for _ in range(2):
        export(DEEPSPEED_FIXTURES[0], tmp_path / "part", exclude_frozen=True)
    with pytest.raises(CheckpointError, match=r"this export lacks, such as frozen\.weight"):
        export(DEEPSPEED_FIXTURES[0], tmp_path / "whole", exclude_frozen=True)
    assert exported(tmp_path / "whole").keys() - exported(tmp_path / "part").keys() == {"frozen.weight"}


def test_a_failed_export_keeps_the_model_that_was_there(tmp_path):
    tensors = {"weight/small": torch.ones(1000), "weight/large": torch.full((1000,), 1e6)}
    run_ranks(lambda: write_tensors(tmp_path / "saved", "a", tensors))
    export(tmp_path / "saved", tmp_path / "out")
    with pytest.raises(CheckpointError, match="large has values too large for float16"):
        export(tmp_path / "saved", tmp_path / "out", dtype="float16", max_shard_size="2KB")
    flip_byte(next((tmp_path / "saved" / "a").glob("rank00001*")), -1)
    with pytest.raises(CheckpointError, match=r"rank00001.*damaged"):
        export(tmp_path / "saved", tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["model.safetensors"]
    assert_same(exported(tmp_path / "out"), {"small": tensors["weight/small"], "large": tensors["weight/large"]})


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(UsageError, match="int8"):
        export(DEEPSPEED_FIXTURES[0], tmp_path, dtype="int8")
    with pytest.raises(UsageError, match="big"):
        export(DEEPSPEED_FIXTURES[0], tmp_path, max_shard_size="big")
    with pytest.raises(CheckpointError, match="holds no checkpoint"):
        export(tmp_path, tmp_path / "out")
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="Cannot write to"):
        export(DEEPSPEED_FIXTURES[0], tmp_path / "file")


def test_zero_to_fp32_functions(tmp_path):
    fixture = DEEPSPEED_FIXTURES[2]
    want = expected_weights(fixture)
    state = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(str(fixture))
    assert_same(state, want)
    assert state["head.weight"] is state["embed.weight"]
    lazy = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(fixture, "global_step3", lazy_mode=True)
    assert_same({name: value.contiguous() for name, value in lazy.items()}, want)
    assert_same(dict(zero_to_fp32.load_state_dict_from_zero_checkpoint(Tiny(), fixture).state_dict()), want)
    zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(fixture, tmp_path)
    assert_same(torch.load(tmp_path / "pytorch_model.bin"), want)
    with pytest.raises(CheckpointError, match="lacks 2 of the model's weights"):
        zero_to_fp32.load_state_dict_from_zero_checkpoint(torch.nn.Linear(2, 2), fixture)
    assert zero_to_fp32.get_model_state_file(fixture / "global_step3", 3).endswith("rank_0_mp_rank_00_model_states.pt")
    assert len(zero_to_fp32.get_optim_files(fixture / "global_step3")) == 2
