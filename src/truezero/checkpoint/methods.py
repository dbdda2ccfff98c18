"""The engine's methods that save and load, under DeepSpeed's names."""

import functools
import os
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.checkpoint import disk, export, folder, live, load, save, writer
from truezero.checkpoint.series import SaveHistory
from truezero.checkpoint.tensor_file import write_tensors
from truezero.checkpoint.together import on_first_rank
from truezero.core.pieces import assemble
from truezero.core.runtime import info_of, runtime
from truezero.core.subclasses import dense, is_wrapper
from truezero.log import warn
from truezero.sharding.model import ShardedModel

_Path = str | os.PathLike[str]


class CheckpointMethods:
    _sharded: ShardedModel

    @functools.cached_property
    def _save_history(self) -> SaveHistory:
        return SaveHistory()

    def save_checkpoint(
        self,
        save_dir: _Path,
        tag: str | int | None = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Save all training state in `save_dir/tag`, atomically. All ranks call this.

        The tag is `global_step<N>` by default. `load_checkpoint` gives `client_state` back.
        """
        engine, state = cast(live.Engine, self), {} if client_state is None else client_state
        with runtime.transaction("saving a checkpoint"):
            save.save(engine, save_dir, tag, state, save_latest=save_latest, exclude_frozen=exclude_frozen_parameters)
        return True

    def wait_for_checkpoint(self) -> None:
        """Return once a save that runs in the background is on the disk, or raise its error. All ranks call this."""
        writer.finish_background_save()

    def load_checkpoint(
        self,
        load_dir: _Path,
        tag: str | int | None = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: load.CustomLoad | None = None,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """Load a truezero or DeepSpeed checkpoint, saved with any ranks and settings. All ranks call this.

        Returns the checkpoint's folder and the client state, or `(None, None)` if `load_dir` holds no checkpoint.
        `custom_load_fn(src=state_dict, dst=module)` loads the model's part. Each rank then reads all the weights.
        """
        flags = load_module_strict, load_optimizer_states, load_lr_scheduler_states, load_module_only
        with runtime.transaction("loading a checkpoint"), torch.inference_mode(False):
            return load.load(cast(live.Engine, self), load_dir, tag, load.Options(*map(bool, flags)), custom_load_fn)

    def save_16bit_model(
        self, save_dir: _Path, save_filename: str = "pytorch_model.bin", exclude_frozen_parameters: bool = False
    ) -> bool:
        """Have rank 0 write the model's `state_dict()` to one file. At stage 3, all ranks call this."""
        with runtime.transaction("saving the model"):
            model = self._sharded
            model.step_state.check_intact()
            path = folder.checked_root(folder.checked_root(save_dir) / save_filename)
            if model.is_stage3:
                state = self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
                on_first_rank("saving the model", lambda: _write_state_dict(state or {}, path))
            elif model.world.rank == 0:
                _write_state_dict(on_host(self.module_state_dict(None, "", True, exclude_frozen_parameters)), path)
        return True

    save_fp16_model = save_16bit_model

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        """The whole `state_dict()` in rank 0's host memory, and None on the others. All ranks call this."""
        model = self._sharded
        live.synchronize(model, "gathering the model's weights")
        state = self.module_state_dict(keep_vars=True, exclude_frozen_parameters=exclude_frozen_parameters)
        whole: dict[int, Tensor] = {}
        with torch_private.unobserved(), torch_private.as_in_a_script():
            tensors = (value for value in state.values() if isinstance(value, Tensor))
            distinct = {id(value): value for value in sorted(tensors, key=live.order_of)}
            for key, value in distinct.items():
                if (info := info_of(value)) and info.flat.replica_group.index == 0:
                    gathered = assemble(info, info.master_piece().to(info.flat.dtype), on=0)
                    if gathered is not None:
                        whole[key] = gathered.cpu()
            # These come last, since a quantised one gathers its parts, and the others must be free to serve that.
            for key, value in distinct.items():
                if not info_of(value) and model.world.rank == 0:
                    whole[key] = (dense(value) if is_wrapper(value) else value.data).to("cpu", copy=True)
        if model.world.rank > 0:
            return None
        return OrderedDict((name, whole.get(id(value), value)) for name, value in state.items())

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict

    def module_state_dict(
        self,
        destination: dict[str, Any] | None = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        """The model's `state_dict()`. At stage 3, an entry is gathered while its values are used."""
        module, state = self._sharded.module, OrderedDict() if destination is None else destination
        nn.Module.state_dict(module, destination=state, prefix=prefix, keep_vars=keep_vars)
        if exclude_frozen_parameters:
            for name, value in nn.Module.state_dict(module, prefix=prefix, keep_vars=True).items():
                if isinstance(value, nn.Parameter) and live.never_trained(value):
                    state.pop(name, None)
        return state

    def load_module_state_dict(
        self, checkpoint: Mapping[str, Any], strict: bool = True, custom_load_fn: load.CustomLoad | None = None
    ) -> None:
        """Load `checkpoint["module"]`, a whole state dict, into the model. All ranks call this."""
        if custom_load_fn:
            custom_load_fn(src=checkpoint["module"], dst=self._sharded.module)
        else:
            self._sharded.module.load_state_dict(checkpoint["module"], strict=strict)


def on_host(state: dict[str, Any]) -> dict[str, Any]:
    """Copy the tensors to the host, out of their flat buffers. Tied weights stay tied; sharded ones are gathered."""
    copies: dict[object, Tensor] = {}
    for name, value in state.items():
        if is_wrapper(value):
            state[name] = dense(value.detach()).cpu()
        elif isinstance(value, Tensor) and value.layout == torch.strided:
            place = info_of(value) or (value.data_ptr(), value.shape, value.stride(), value.dtype)
            if place not in copies:
                copies[place] = value.detach().to("cpu", copy=True)
            state[name] = copies[place]
        elif isinstance(value, Tensor):
            state[name] = value.detach()
    return state


def _write_state_dict(state: dict[str, Any], path: Path) -> None:
    with disk.explained("save to", path.parent):
        disk.make_folder(path.parent)
    with disk.replacing(path) as file:
        if path.suffix == ".safetensors":
            write_tensors(file, state)
        else:
            disk.save_pickle(state, file)
    if path.name == "pytorch_model.bin" and (others := export.model_files(path.parent, safetensors=True)):
        warn(f"{path} is saved, but from_pretrained prefers {others[0]}. If that is older, remove it.")
