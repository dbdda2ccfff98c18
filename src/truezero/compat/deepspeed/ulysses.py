"""DeepSpeed's Ulysses for transformers: the script's loader slices the sequences, and the engine splits attention."""

import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn.functional  # Ulysses scripts use it without importing it.
from torch import Tensor

from truezero import torch_private
from truezero.compat.deepspeed.sequence_groups import initialize_sequence_parallel
from truezero.errors import UsageError
from truezero.transforms.sequence.exchange import even_bounds
from truezero.transforms.sequence.groups import groups
from truezero.transforms.sequence.other_models import other_models

__all__ = ["UlyssesSPAttentionHF", "UlyssesSPDataLoaderAdapter"]

# These belong to images or sound, whatever their shapes are.
_NOT_BY_TOKEN = ("pixel_", "image_", "video_", "input_features", "cu_seq")


class UlyssesSPAttentionHF:
    @classmethod
    def register_with_transformers(
        cls,
        model_name_or_path: Any,
        core_attn_implementation: str | None,
        sequence_parallel_size: int,
        micro_batch_size: int | None = None,
        seq_length: int | None = None,
        seq_length_is_variable: bool = True,
        disable_in_eval: bool = False,
        max_length: int | None = None,
    ) -> Any:
        """Returns the `mpu` to pass to `initialize`, which splits that engine's model and no other.

        The model keeps its own attention function, and every batch may have another shape. So only the size and
        `disable_in_eval` matter.
        """
        if sequence_parallel_size == 1:
            return None
        initialize_sequence_parallel(sequence_parallel_size)
        groups.ulysses_attention = "in training" if disable_in_eval else "always"
        other_models.watch(importlib.import_module("transformers").PreTrainedModel)
        return importlib.import_module("truezero.runtime.sequence_parallel.parallel_state_sp")


class UlyssesSPDataLoaderAdapter:
    """Each rank loads a batch of its own. The group then takes these in turn, each rank with one slice of the tokens.

    `labels` become `shift_labels`, which are shifted before they are sliced.
    """

    def __init__(self, dl: Any, sp_rank: int, sp_group: Any, sp_world_size: int, device: Any) -> None:
        self.dl, self.sp_rank, self.sp_group, self.sp_world_size = dl, sp_rank, sp_group, sp_world_size
        self.device = device
        self._running: Iterator[dict[str, Any]] | None = None
        # To resume, accelerate builds a new DataLoader from these, and skips items of the batch sampler.
        self.prefetch_factor = None
        self.dataset, self.sampler, self.batch_sampler, self.collate_fn = _Identity(dl), None, _AsSampler(self), _only

    def __len__(self) -> int:
        return len(self.dl) * self.sp_world_size

    def set_epoch(self, epoch: int) -> None:
        batches = getattr(self.dl, "batch_sampler", None)
        for each in (self.dl, getattr(self.dl, "sampler", None), batches, getattr(batches, "batch_sampler", None)):
            if each is not None and hasattr(each, "set_epoch"):
                each.set_epoch(epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for own in self.dl:
            batches: list[Any] = [None] * self.sp_world_size
            on_host = torch_private.map_instances(Tensor, Tensor.cpu, dict(own)) if isinstance(own, Mapping) else None
            dist.all_gather_object(batches, on_host, group=self.sp_group)
            slices = [self._own_slice(batch) for batch in batches]
            # accelerate ends an update when its loader ends, which is only after the last of these.
            is_last = getattr(self.dl, "end_of_dataloader", False)
            for turn, each in enumerate(slices, 1):
                if is_last:
                    self.dl.end_of_dataloader = turn == len(slices)
                batch = torch_private.map_instances(Tensor, lambda tensor: tensor.to(self.device), each)
                other_models.note_slice(batch["input_ids"])
                yield batch

    def __next__(self) -> dict[str, Any]:
        self._running = self._running or iter(self)
        try:
            return next(self._running)
        except StopIteration:
            self._running = None
            raise

    def _own_slice(self, batch: dict[str, Any] | None) -> dict[str, Any]:
        if batch is None or "input_ids" not in batch or not batch.keys() & {"labels", "shift_labels"}:
            has = "is no dict" if batch is None else f"has only {', '.join(batch)}"
            raise UsageError(f"Ulysses needs batches with input_ids and labels, but one {has}. Correct the collator.")
        shape = batch["input_ids"].shape
        if shape[-1] < self.sp_world_size:
            raise UsageError(
                f"A batch has {shape[-1]} tokens in a row, too few for {self.sp_world_size} slices. Pad it, for "
                f"instance with pad_to_multiple_of={self.sp_world_size}."
            )
        if (labels := batch.pop("labels", None)) is not None:
            batch.setdefault("shift_labels", torch.nn.functional.pad(labels[..., 1:], (0, 1), value=-100))
        start, stop = even_bounds(shape[-1], self.sp_world_size)[self.sp_rank : self.sp_rank + 2]

        def own(name: str, value: Any) -> Any:
            if not isinstance(value, Tensor) or value.ndim < 2 or name.startswith(_NOT_BY_TOKEN):
                return value
            dim = value.ndim - 1 if name == "position_ids" else 1
            return value.narrow(dim, start, stop - start).contiguous() if value.shape[dim] == shape[-1] else value

        return {name: own(name, value) for name, value in batch.items()}


class _AsSampler:
    """A batch sampler whose "indexes" are the batches themselves."""

    def __init__(self, adapter: UlyssesSPDataLoaderAdapter) -> None:
        self._adapter, self.set_epoch = adapter, adapter.set_epoch

    def __len__(self) -> int:
        return len(self._adapter)

    def __iter__(self) -> Iterator[list[dict[str, Any]]]:
        return ([batch] for batch in self._adapter)


class _Identity:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader.dataset)

    def __getitem__(self, batch: Any) -> Any:
        return batch


def _only(batches: list[Any]) -> Any:
    return batches[0]
