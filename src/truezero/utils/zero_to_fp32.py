"""Whole model weights from a truezero or DeepSpeed checkpoint, in one process, under DeepSpeed's function names."""

import argparse
import functools
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from truezero.checkpoint import disk, folder, manifest
from truezero.checkpoint.export import ModelView, parse_dtype, parse_size, write_model
from truezero.checkpoint.formats import open_checkpoint
from truezero.errors import CheckpointError, TruezeroError
from truezero.log import warn

__all__ = [
    "convert_zero_checkpoint_to_fp32_state_dict",
    "convert_zero_checkpoint_to_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint",
    "get_model_state_file",
    "get_optim_files",
    "load_state_dict_from_zero_checkpoint",
]

_Path = str | os.PathLike[str]


class _LazyTensor:
    def __init__(self, model: ModelView, name: str) -> None:
        self._model, self._name = model, name
        self.shape, self.dtype = torch.Size(model.infos[name].shape), model.infos[name].dtype

    def contiguous(self) -> torch.Tensor:
        return self._model.tensor(self._name)


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: _Path, tag: str | None = None, exclude_frozen_parameters: bool = False, lazy_mode: bool = False
) -> dict[str, Any]:
    """The model's `state_dict()` with fp32 weights. With `lazy_mode`, each value is read by its `.contiguous()`."""
    checkpoint = open_checkpoint(checkpoint_dir, tag)
    model = ModelView(checkpoint, torch.float32, exclude_frozen_parameters)
    if lazy_mode:
        return {name: _LazyTensor(model, name) for name in model.keys}
    with checkpoint:
        return model.state_dict() | checkpoint.run.extra_state


def convert_zero_checkpoint_to_state_dict(
    checkpoint_dir: _Path,
    output_dir: _Path,
    dtype: torch.dtype | str = torch.float32,
    max_shard_size: str | int | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Write `pytorch_model.bin`, or `model.safetensors`, into `output_dir`: in shards with an index if it is large."""
    cast, limit = parse_dtype(dtype), None if max_shard_size is None else parse_size(max_shard_size)
    with open_checkpoint(checkpoint_dir, tag) as checkpoint:
        model = ModelView(checkpoint, cast, exclude_frozen_parameters)
        write_model(model, Path(output_dir), max_file_bytes=limit, safetensors=safe_serialization)
    if checkpoint.run.extra_state:
        warn(f"The extra state of modules is left out: {', '.join(checkpoint.run.extra_state)}.")


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: _Path,
    output_dir: _Path,
    max_shard_size: str | int | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """`convert_zero_checkpoint_to_state_dict` in fp32."""
    convert_zero_checkpoint_to_state_dict(
        checkpoint_dir, output_dir, torch.float32, max_shard_size, safe_serialization, tag, exclude_frozen_parameters
    )


def load_state_dict_from_zero_checkpoint(
    model: torch.nn.Module, checkpoint_dir: _Path, tag: str | None = None
) -> torch.nn.Module:
    """Move `model` to the CPU and load the checkpoint's weights. Only frozen weights may be absent from it."""
    with open_checkpoint(checkpoint_dir, tag) as checkpoint:
        state = ModelView(checkpoint, torch.float32).state_dict() | checkpoint.run.extra_state
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    if missing := [name for name in trained if name not in state and name not in checkpoint.run.excluded]:
        raise CheckpointError(f"{checkpoint_dir} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    model.cpu().load_state_dict(state, strict=False)
    return model


def main(arguments: list[str] | None = None) -> None:
    """The command line of DeepSpeed's `zero_to_fp32.py`."""
    parser = argparse.ArgumentParser(
        description="Write the weights of a truezero or DeepSpeed checkpoint as one model."
    )
    parser.add_argument("checkpoint_dir", help="the folder that was given to save_checkpoint")
    parser.add_argument("output_dir", help="the folder to write")
    parser.add_argument("--dtype", default="float32", help="float32, bfloat16 or float16")
    parser.add_argument("--max_shard_size", default="5GB", help="start another file beyond this size")
    parser.add_argument("--safe_serialization", action="store_true", help="write safetensors, not pickles")
    parser.add_argument("-t", "--tag", help="by default the latest")
    parser.add_argument("--exclude_frozen_parameters", action="store_true", help="leave frozen weights out")
    parser.add_argument("-d", "--debug", action="store_true", help="show the traceback of an error")
    options = vars(parser.parse_args(arguments))
    shows_traceback = options.pop("debug")
    try:
        convert_zero_checkpoint_to_state_dict(**options)
    except TruezeroError as error:
        if shows_traceback:
            raise
        parser.exit(1, f"error: {error}\n")
    print(f"Wrote the model to {options['output_dir']}.")


# lightning opens the files that the next two functions name with `torch.load`, for the stage and the client state.
# A truezero checkpoint has no such files, so they are made in a temporary folder that lasts as long as the process.


def get_optim_files(checkpoint_dir: _Path) -> list[str]:
    """Files that hold `["optimizer_state_dict"]["zero_stage"]`. `checkpoint_dir` is one tag's folder."""
    if _is_ours(checkpoint_dir):
        with open_checkpoint(checkpoint_dir) as checkpoint:
            return [_temporary_file({"optimizer_state_dict": {"zero_stage": checkpoint.run.stage}})]
    return _deepspeed_files(checkpoint_dir, "optim_states.pt")


def get_model_state_file(checkpoint_dir: _Path, zero_stage: int) -> str:
    """A file that holds the client state. `checkpoint_dir` is one tag's folder."""
    if _is_ours(checkpoint_dir):
        with open_checkpoint(checkpoint_dir) as checkpoint:
            return _temporary_file(checkpoint.client_state())
    return _deepspeed_files(checkpoint_dir, "model_states.pt")[0]


def _is_ours(checkpoint_dir: _Path) -> bool:
    with disk.explained("read", Path(checkpoint_dir)):
        return bool(folder.manifest_in(Path(checkpoint_dir)))


def _deepspeed_files(checkpoint_dir: _Path, ending: str) -> list[str]:
    paths = [path for path in folder.deepspeed_files(Path(checkpoint_dir)) if path.name.endswith(ending)]
    if not paths:
        raise CheckpointError(f"{checkpoint_dir} holds neither {manifest.NAME} nor *_{ending}. Give one tag's folder.")
    return [str(path) for path in sorted(paths, key=lambda path: [int(n) for n in re.findall(r"\d+", path.name)])]


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="truezero-")


def _temporary_file(state: dict[str, Any]) -> str:
    with tempfile.NamedTemporaryFile(dir=_temporary_folder().name, suffix=".pt", delete=False) as file:
        torch.save(state, file)
    return file.name


if __name__ == "__main__":
    main()
