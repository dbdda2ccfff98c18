"""Adds to an out-of-memory error where the memory went, and the smallest change of settings that should fit."""

import contextlib
import itertools
import json
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truezero import torch_private
from truezero.config import Settings, load_settings
from truezero.config.memory import USABLE_SHARE, ActivationPolicy, decimal_size
from truezero.core.extension import EngineCall, Extension
from truezero.device_memory import memory_in_use
from truezero.features.memory import meter
from truezero.features.memory.activation_size import MicroBatch, ModelSizes
from truezero.features.memory.budget import Budget
from truezero.features.memory.choices import ZERO_BLOCKS
from truezero.features.memory.estimate import estimate
from truezero.features.memory.tracing import Trace
from truezero.sharding.model import ShardedModel
from truezero.transforms.base.forward_call import tokens_of
from truezero.transforms.base.model_parts import find_parts

_TITLE = "truezero: the memory of rank"
_ACTIVATIONS = "activations, and all else in torch"


class OutOfMemoryNotes(Extension):
    """Uses `add_note`, so the error keeps the class and the message by which accelerate recognises it."""

    def __init__(self, model: ShardedModel) -> None:
        self._model: ShardedModel = weakref.proxy(model)
        # The rows and the length of the last batch.
        self._shape = (1, 1)
        # What other models and the script held when training began.
        self._foreign_bytes: int | None = None

    def before_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        named = {**args[0], **kwargs} if args and isinstance(args[0], Mapping) else kwargs
        given = (each for each in (tokens_of(named), *args, *named.values()) if isinstance(each, Tensor))
        if (first := next((each for each in given if each.ndim > 1), None)) is not None:
            self._shape = first.shape[0], first.shape[1]
        if self._foreign_bytes is None:
            self._foreign_bytes = max(memory_in_use(self._model.world.device) - sum(_held(self._model).values()), 0)

    def around_call(self, call: EngineCall) -> AbstractContextManager[None]:
        return self._explaining()

    def around_autograd(self, roots: Sequence[Any]) -> AbstractContextManager[None]:
        return self._explaining()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            # Inside a collective it has become a `RankError`, since the ranks cannot go on.
            is_memory = any(isinstance(each, torch.OutOfMemoryError) for each in (error, error.__cause__))
            if is_memory and not any(note.startswith(_TITLE) for note in getattr(error, "__notes__", ())):
                with contextlib.suppress(Exception):  # Nothing may hide the error itself.
                    self._explain(error)
            raise

    def _explain(self, error: BaseException) -> None:
        model = self._model
        device, room, rows = model.world.device, meter.capacity(model.world), _held(model)
        in_use = memory_in_use(device)
        rows[_ACTIVATIONS] = max(in_use - sum(rows.values()), 0)
        rows["reserved, but in gaps that are too small"] = room.reserved - in_use
        rows["outside torch: the context, NCCL, other processes"] = room.total - room.free - room.reserved
        rows["free"] = room.free
        table = (f"  {decimal_size(nbytes):>10}  {name}" for name, nbytes in rows.items())
        error.add_note("\n".join([f"{_TITLE} {model.world.rank}, {decimal_size(room.total)} in all:", *table]))
        capacity = room.free + room.reserved - (self._foreign_bytes or 0)
        error.add_note(_Search(model, *self._shape, capacity).advice())


def _held(model: ShardedModel) -> dict[str, int]:
    """The bytes on the device that the engine knows the purpose of."""

    def nbytes(*values: Any) -> int:
        with torch_private.subclasses_off():
            return sum(each.nbytes for each in torch_private.instances_in(Tensor, values) if each.device == device)

    flats, device = model.flats, model.world.device
    buffers = {flat: nbytes(flat.buffer.data) for flat in flats if flat.buffer}
    persistent = sum(size for flat, size in buffers.items() if flat.placement.persistent)
    kept = sum(each.kept_bytes for each in model.extensions if isinstance(each, Budget))
    return {
        "weights": persistent + nbytes([flat.master.stored for flat in flats if not flat.master.is_view]),
        "gradients": nbytes([flat.grad.tensors() for flat in model.grads.flats]),
        "optimizer state": nbytes([info.state.values for info in model.infos.values()]),
        "truezero's caches: gathered weights, kept activations": sum(buffers.values()) - persistent + kept,
    }


class _Change(NamedTuple):
    """A setting, or none if `text` is empty. Of two changes, the one with the lower `cost` is the smaller."""

    value: Any
    cost: float = 0
    text: str = ""


class _Search:
    """Tries combinations of settings on the planner's estimate of the running model."""

    def __init__(self, model: ShardedModel, rows: int, length: int, capacity: int) -> None:
        self._model, self._rows, self._length, self._capacity = model, rows, length, capacity
        settings, parts = model.settings, find_parts(model.module)
        self._sizes = parts and ModelSizes.from_config(parts.config, settings.dtype.itemsize)
        self._can_checkpoint = bool(parts and parts.model.supports_gradient_checkpointing)
        self._policy = ActivationPolicy()
        if self._sizes:
            has_budget = bool(settings.truezero.memory_budget)  # A budget has turned on every saving already.
            self._policy = ActivationPolicy.of(settings.truezero, self._sizes.width, default=has_budget)

    def advice(self) -> str:
        options = self._placements(), self._checkpointing(), self._policies(), self._batches()
        fixed, *now = (each[0].value for each in options)
        # The run did not fit, so scale the activations until its settings exceed the capacity by 10%.
        scale = max((1.1 * self._capacity - fixed) / self._activations(*now), 1)
        for changes in sorted(itertools.product(*options), key=lambda changes: sum(each.cost for each in changes)):
            peak = changes[0].value + scale * self._activations(*(each.value for each in changes[1:]))
            if peak <= USABLE_SHARE * self._capacity:
                steps = "".join(f"\n  - {each.text}" for each in changes if each.text)
                return f"The smallest change that should fit, with a peak of about {decimal_size(int(peak))}:{steps}"
        return (
            "By the estimates, no stage, CPU offload, checkpointing or micro-batch makes this fit. For long rows, "
            "try offload_activations or sequence_parallel. Otherwise use NVMe offload, more ranks or LoRA. "
            "`truezero plan` compares them."
        )

    def _activations(self, checkpoints: bool, policy: ActivationPolicy, rows: int) -> int:
        if not self._sizes:
            return rows
        tokens = rows * self._length // self._model.mesh.sequence.size
        return MicroBatch(self._sizes, tokens, checkpoints, policy).nbytes(policy)

    def _placements(self) -> list[_Change]:
        """Each ZeRO block that takes less than the config's, with its peak apart from activations."""

        def peak(settings: Settings) -> int:
            return estimate(self._model.module, settings, self._model.world.size, Trace()).peak

        settings = self._model.settings
        changes = [_Change(peak(settings))]
        for block in ZERO_BLOCKS.values():
            zero = load_settings({"zero_optimization": block}).zero
            if zero.stage >= settings.zero.stage and zero.offload_optimizer.device != "nvme":
                cost = 1 + zero.stage / 10 + 4 * ("offload_optimizer" in block) + 2 * ("offload_param" in block)
                if (nbytes := peak(settings.model_copy(update={"zero": zero}))) < changes[0].value:
                    changes.append(_Change(nbytes, cost, f'In the config: "zero_optimization": {json.dumps(block)}'))
        return changes

    def _checkpointing(self) -> list[_Change]:
        on = _Change(True, 2, "Turn on gradient checkpointing: gradient_checkpointing=True")
        return [_Change(self._model.recomputes)] + [on] * (self._can_checkpoint and not self._model.recomputes)

    def _policies(self) -> list[_Change]:
        changes, policy = [_Change(self._policy)], self._policy
        if self._sizes:
            allowed = ActivationPolicy.of(self._model.settings.truezero, self._sizes.width, default=True)
            for name, cost in (("chunked_loss", 0.5), ("tiled_mlp", 2.5)):
                if not getattr(policy, name) and getattr(allowed, name):
                    policy = policy._replace(**{name: getattr(allowed, name)})
                    added = {each: True for each in policy.names if each not in self._policy.names}
                    changes.append(_Change(policy, cost, f'In the config, add to "truezero": {json.dumps(added)}'))
        return changes

    def _batches(self) -> list[_Change]:
        """Smaller micro-batches with the same batch. A trainer may pass several rows for a sample, as DPO does."""
        batch, changes = self._model.batch, [_Change(self._rows)]
        for parts in range(2, batch.micro_batch_size + 1):
            if batch.micro_batch_size % parts == 0:
                text = (
                    f"Use a micro-batch of {batch.micro_batch_size // parts}, with gradient_accumulation_steps "
                    f"{batch.accumulation * parts}"
                )
                changes.append(_Change(-(-self._rows // parts), 2 - 1 / parts, text))
        return changes
