"""What a checkpoint holds, whichever program wrote it: flat tensors by key, and a record of the run."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat

WEIGHT = "weight/"
BUFFER = "buffer/"
GRADIENT = "gradient/"
# Followed by the name of a tensor subclass in the model, a slash and the path of a plain tensor inside it.
INNER = "inner/"
# Followed by a parameter's name: the entries of its optimizer state that are neither numbers nor plain tensors.
OBJECTS = "optimizer_objects/"
# What `optim.own_state` collects.
OWN_STATE = "optimizer_own"

_FILL_ELEMENTS = 1 << 22


def optimizer_key(parameter: str, state: str) -> str:
    return f"optimizer/{state}/{parameter}"


def rank_key(rank: int, key: str) -> str:
    """The key of one rank's own version of `key`."""
    return f"rank{rank}/{key}"


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


@dataclass(frozen=True)
class Piece:
    """Elements `start` to `stop` of a flattened tensor. `fetch` is called once, when they are about to be written."""

    key: str
    info: TensorInfo
    start: int
    stop: int
    fetch: Callable[[], torch.Tensor]

    @staticmethod
    def whole(key: str, tensor: torch.Tensor) -> "Piece":
        return Piece(key, TensorInfo(tuple(tensor.shape), tensor.dtype), 0, tensor.numel(), lambda: tensor)


class Record(BaseModel):
    model_config = ConfigDict(strict=True)


class GroupRecord(Record):
    parameters: list[str]
    settings: dict[str, Any]


class StateRecord(Record):
    """One parameter's optimizer state: small values in place, and the names of those stored as tensors."""

    values: dict[str, Any] = {}
    tensors: list[str] = []
    has_objects: bool = False


class OptimizerRecord(Record):
    kind: str | None = None  # the class whose `step` it used, which DeepSpeed does not record
    groups: list[GroupRecord]
    state: dict[str, StateRecord]
    is_ordered: bool = False  # whether the groups list their parameters in the optimizer's own order
    own: dict[Any, Any] = {}  # entries of the optimizer's `state` that belong to no parameter


class RunRecord(Record):
    """The counters, optimizer groups, schedule and other small state that is the same on every rank."""

    stage: NonNegativeInt = 0
    global_steps: NonNegativeInt = 0
    global_samples: NonNegativeInt = 0
    skipped_steps: NonNegativeInt = 0
    micro_steps: NonNegativeInt | None = None
    accumulation: NonNegativeInt | None = None
    first_micro_step: NonNegativeInt = 0  # the micro-step from which accumulation windows are counted
    pending_passes: NonNegativeInt = 0  # backward passes since the last `step()`
    gradient_divisor: PositiveFloat = 1.0  # what turns saved gradients into those of one process
    owed_step: bool | None = None  # after backward and before `step()`: whether that step is a boundary
    frozen: list[str] = []  # weights that are frozen and were never trained
    excluded: list[str] = []  # frozen weights that were left out
    # To recognise a peft model's base by: see `checkpoint.adapters`.
    samples: dict[str, list[float]] = {}
    checksums: dict[str, int] = {}
    extra_state: dict[str, Any] = {}  # entries of `state_dict()` that are neither parameters nor buffers
    model_config_json: str | None = None
    adapters: dict[str, Any] = {}  # a peft model's adapters, by name: see `checkpoint.adapters`
    optimizer: OptimizerRecord | None = None
    scheduler_kind: str | None = None
    scheduler: Any = None
    loss_scale: dict[str, Any] | None = None
    loader: dict[str, Any] | None = None
    narrow_wire: bool | None = None  # whether the engine had chosen to send gradients in 16 bits, if it had chosen
    overrides: dict[str, float] = {}  # what the script had set in place of the config's values
    earlier_saves: list[str] = []  # the identities of this run's older checkpoints, for `keep_last`


class Checkpoint(ABC):
    """A checkpoint opened for reading. Every method raises `CheckpointError` rather than return damaged data."""

    folder: Path
    identity: str  # equal on two ranks only if they opened the same save
    ranks: int
    tensors: dict[str, TensorInfo]
    ties: dict[str, str]  # another name of a weight -> the name that it is stored under
    run: RunRecord
    optimizer_fault: str | None = None  # why the optimizer state, though saved, cannot be read

    @abstractmethod
    def check_files(self, rank: int = 0, ranks: int = 1) -> None:
        """Check this rank's share of the files, so that the ranks together notice any that is missing or cut."""

    @abstractmethod
    def verify(self, ranges: Sequence[tuple[str, int, int]]) -> None:
        """After `check_files`, make sure that each (key, start, stop) can be read, without keeping it."""

    @abstractmethod
    def read_into(self, key: str, start: int, out: torch.Tensor) -> None:
        """Fill `out`, a flat contiguous host tensor of the stored dtype, with the elements from `start` on."""

    @abstractmethod
    def client_state(self, rank: int = 0) -> dict[str, Any]: ...

    def random_state(self, rank: int) -> dict[str, Any] | None:
        return None

    @abstractmethod
    def close(self) -> None: ...

    def read(self, key: str, start: int, stop: int) -> torch.Tensor:
        out = torch.empty(stop - start, dtype=self.tensors[key].dtype, device="cpu")
        self.read_into(key, start, out)
        return out

    def fill(self, key: str, start: int, target: torch.Tensor) -> None:
        """Like `read_into`, for a flat `target` of any dtype on any device."""
        if target.is_cpu and target.dtype == self.tensors[key].dtype:
            self.read_into(key, start, target)
            return
        for at in range(0, len(target), _FILL_ELEMENTS):
            part = target[at : at + _FILL_ELEMENTS]
            part.copy_(self.read(key, start + at, start + at + len(part)))

    def read_whole(self, key: str) -> torch.Tensor:
        info = self.tensors[key]
        return self.read(key, 0, info.numel).view(info.shape)

    def read_bytes(self, key: str) -> bytes:
        return self.read_whole(key).numpy().tobytes()

    def model_keys(self) -> dict[str, str]:
        """The key of each name in the model's `state_dict()`, the other names of tied weights included."""
        keys = {key.partition("/")[2]: key for key in self.tensors if key.startswith((WEIGHT, BUFFER))}
        return keys | {alias: keys[name] for alias, name in self.ties.items() if name in keys}

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
