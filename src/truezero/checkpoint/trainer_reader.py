"""Presents what transformers' Trainer has saved under DDP or FSDP2 as whole tensors by name.

These files do not describe themselves: DDP numbers the optimizer's parameters, and transformers and peft rename
weights as they save. So they are read with the help of the engine that is to resume.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from truezero.checkpoint import live, torch_files
from truezero.checkpoint.contents import (
    WEIGHT,
    Checkpoint,
    GroupRecord,
    OptimizerRecord,
    RunRecord,
    StateRecord,
    TensorInfo,
    optimizer_key,
)
from truezero.checkpoint.merge import sources
from truezero.checkpoint.torch_files import Saved
from truezero.errors import CheckpointError

_ADAPTER_FILE = "adapter_model.safetensors"
_NESTED = "__bnb_optimizer_quant_state__"
# The files do not name the optimizer, so it is told by its groups' keys. Schedules and torch's releases add these.
_INCIDENTAL_SETTINGS = {"initial_lr", "param_names", "decoupled_weight_decay", "foreach", "fused", "capturable"}


class TrainerCheckpoint(Checkpoint):
    """One `checkpoint-N` folder. Tensors are read only when a rank asks for its part of them."""

    def __init__(self, folder: Path, engine: live.Engine, adapters: dict[str, Any]) -> None:
        """`adapters` is what `checkpoint.adapters.describe` says of the engine's model."""
        self.folder, self.ranks, self.ties = folder, 0, {}
        self._model = engine._sharded
        self._names = {param: live.plain_name(name) for name, param in self._model.module.named_parameters()}
        try:
            steps = sources.read_json(folder / "trainer_state.json")["global_step"]
            self.run = RunRecord(global_steps=steps, global_samples=steps * self._model.batch.train_batch_size)
            self._saved = {WEIGHT + name: each for name, each in self._weights(adapters).items()}
            self._index_optimizer(engine._optimizer.param_groups)
            self._index_rest(has_adapters=bool(adapters))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise CheckpointError(f"The files in {folder} are not those of one checkpoint: {error!r}") from error
        self.tensors = {key: each.info for key, each in self._saved.items()}
        self.identity = f"Trainer's step {steps}, with {len(self.tensors)} tensors"

    def check_files(self, rank: int = 0, ranks: int = 1) -> None:
        """These files have no checksums. `verify` finds those that are missing or cut."""

    def verify(self, ranges: Sequence[tuple[str, int, int]]) -> None:
        for key, start, stop in ranges:
            if start < stop:
                self._saved[key].read(start, stop)

    def read_into(self, key: str, start: int, out: Tensor) -> None:
        if out.numel():  # Otherwise every rank would read every tensor.
            out.copy_(self._saved[key].read(start, start + out.numel()))

    def client_state(self, rank: int = 0) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        self._saved = {}
        torch_files.forget_last_read()

    def _of_fsdp(self, stem: str, key: str) -> Any:
        """What accelerate has saved as a full state dict or as a sharded one, or None."""
        if (path := self.folder / f"{stem}.bin").exists():
            return torch_files.load(path)
        return torch_files.load_distributed(path)[key] if (path := self.folder / f"{stem}_0").exists() else None

    def _weights(self, adapters: dict[str, Any]) -> dict[str, Saved]:
        module: Any = getattr(self._model.module, "_orig_mod", self._model.module)
        of_fsdp = {name: _saved(each) for name, each in (self._of_fsdp("pytorch_model_fsdp", "model") or {}).items()}
        if not adapters:
            found = of_fsdp or {name: Saved.of(each.info, each.read) for name, each in self._in_folder(module).items()}
            return {live.plain_name(name): each for name, each in found.items()}
        weights = {}
        for adapter, record in adapters.items():
            path = self.folder / ("" if adapter == "default" else adapter) / _ADAPTER_FILE
            found = of_fsdp if adapter == module.active_adapter else {}
            if not found and path.exists():
                found = {key: Saved.of(each.info, each.read) for key, each in sources.in_file(path).items()}
            # peft computes this one as it saves. Without a network behind it, it is the embedding itself.
            names = record["tensors"] | {"prompt_embeddings": f"prompt_encoder.{adapter}.embedding.weight"}
            for key, each in found.items():
                if not isinstance(name := names.get(key, key), str):
                    raise CheckpointError(f"peft changes {key} as it saves, so truezero cannot resume from {path}.")
                weights[name] = each
        return weights

    def _in_folder(self, module: Any) -> dict[str, sources.Stored]:
        if not any(self.folder.glob("*model*")):
            raise CheckpointError(f"{self.folder} holds no weights. Give a folder such as OUTPUT_DIR/checkpoint-500.")
        if hasattr(module, "save_pretrained") and hasattr(module, "base_model_prefix"):
            return sources.in_folder(self.folder, module, torch.float32)
        return {
            name: each for path in sources.weight_files(self.folder) for name, each in sources.in_file(path).items()
        }

    def _index_optimizer(self, own_groups: list[dict[str, Any]]) -> None:
        if (path := self.folder / "optimizer.pt").exists():
            saved = torch_files.load(path)
        elif (saved := self._of_fsdp("optimizer", "optimizer")) is None:
            self.optimizer_fault = "it has none, as with save_only_model"
            return
        groups = saved["param_groups"]
        groups = [groups[index] for index in sorted(groups)] if isinstance(groups, dict) else groups
        if differing := (groups[0].keys() ^ own_groups[0].keys()) - _INCIDENTAL_SETTINGS:
            self.optimizer_fault = f"it is another optimizer's, since only one of the two has {min(differing)}"
        names = self._names_in(groups, own_groups)
        self.run.optimizer = record = OptimizerRecord(kind=None, groups=[], state={})
        for group in groups:
            settings = {
                key: _materialized(value) for key, value in group.items() if key not in ("params", "param_names")
            }
            record.groups.append(GroupRecord(parameters=[names[each] for each in group["params"]], settings=settings))
        scalars = {name for param, name in self._names.items() if not param.ndim}
        for parameter, state in saved.get("state", {}).items():
            name = names[parameter]
            record.state[name] = self._index_state(name, _unwrapped(state), is_scalar=name in scalars)

    def _index_state(self, name: str, state: dict[str, Any], *, is_scalar: bool) -> StateRecord:
        """Sorts one weight's state into tensors, which are read in parts, and numbers, which every rank gets."""
        record = StateRecord()
        for key, value in state.items():
            if isinstance(value, int | float | None):
                record.values[key] = value
            elif not isinstance(value, Tensor | Saved):
                self.optimizer_fault = f"its {key} is a {type(value).__name__}, and not a tensor or a number"
            elif (saved := _saved(value)).info.dtype == torch.uint8:
                self.optimizer_fault = f"its {key} is quantised in blocks, as in 8-bit optimizers"
            elif saved.info.shape or (is_scalar and key != "step"):
                self._saved[optimizer_key(name, key)] = saved
                record.tensors.append(key)
            else:
                record.values[key] = _materialized(saved)
        return record

    def _names_in(self, groups: list[dict[str, Any]], own_groups: list[dict[str, Any]]) -> dict[Any, str]:
        """FSDP names the parameters. DDP numbers them, in the order in which the same script passes them again."""
        listed = [each for group in groups for each in group["params"]]
        if all(isinstance(each, str) for each in listed):
            return {name: live.plain_name(name) for name in listed}
        sizes, own_sizes = (
            [len(group["params"]) for group in each if group["params"]] for each in (groups, own_groups)
        )
        if sizes != own_sizes:
            raise CheckpointError(
                f"The optimizer in {self.folder} has groups of {sizes} parameters, but this run's has {own_sizes}. "
                "Train the same weights, and remove the config's optimizer block, so that Trainer builds it as before."
            )
        return dict(zip(listed, (self._names[each] for group in own_groups for each in group["params"]), strict=True))

    def _index_rest(self, *, has_adapters: bool) -> None:
        run, settings = self.run, self._model.settings
        run.frozen = [name for param, name in self._names.items() if not param.requires_grad]
        if has_adapters:
            run.excluded = run.frozen + [live.plain_name(name) for name, _ in self._model.module.named_buffers()]
        if (path := self.folder / "scheduler.pt").exists():
            run.scheduler = torch_files.load(path)
        elif not self.optimizer_fault:
            raise CheckpointError(f"{path} is missing. Restore it, or load only the weights, with from_pretrained.")
        if settings.scales_loss and (path := self.folder / "scaler.pt").exists():
            scaler = torch_files.load(path)
            good_steps, patience = int(scaler["_growth_tracker"]), settings.fp16.hysteresis
            run.loss_scale = {"scale": float(scaler["scale"]), "good_steps": good_steps, "patience": patience}


def _unwrapped(state: dict[str, Any]) -> dict[str, Any]:
    """bitsandbytes hides its moments from FSDP in a nested dict, at any width."""
    return {key: value for key, value in state.items() if key != _NESTED} | state.get(_NESTED, {})


def _saved(value: Tensor | Saved) -> Saved:
    return value if isinstance(value, Saved) else Saved.of(TensorInfo(tuple(value.shape), value.dtype), value.detach)


def _materialized(value: Any) -> Any:
    """A value that no longer depends on its file."""
    if not isinstance(value, Tensor | Saved):
        return value
    saved = _saved(value)
    return saved.read(0, saved.info.numel).view(saved.info.shape).clone()
