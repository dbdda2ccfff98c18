"""Turns the memory-saving settings on: those that the config names, and those that a memory budget finds it needs."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor, is_grad_enabled, nn

from truezero import log, torch_private
from truezero.errors import TruezeroError
from truezero.execution.runtime import runtime
from truezero.parallel import survey
from truezero.parallel.anatomy import Anatomy
from truezero.parallel.chunked_loss import ChunkedLoss
from truezero.parallel.offload import ActivationOffload
from truezero.parallel.proof import proof_of
from truezero.parallel.tiled_mlp import TiledForward, find_tileable
from truezero.params.storage import return_freed_memory
from truezero.plan.long_sequences import Savers, Transformer
from truezero.sharding.model import ShardedModel


class MemorySavers:
    """A setting that the budget has turned on stays on. Otherwise a shorter batch could take more memory than a longer
    one that the budget has measured."""

    def __init__(self, model: ShardedModel, anatomy: Anatomy, cleanup: contextlib.ExitStack) -> None:
        self._anatomy, self._settings, self._cleanup = anatomy, model.settings, cleanup
        self._sizes = Transformer.from_config(anatomy.config, model.settings.dtype.itemsize)
        self._loss = ChunkedLoss(anatomy, proof_of(model), cleanup) if anatomy.head is not None else None
        self._offload = ActivationOffload(model.storage, model.units, cleanup)
        # Bytes that the budget leaves for activations.
        self._room = 0
        # Around the survey, which one rank may run alone.
        self.unsplit: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self.on = Savers()
        self._turn_on(self._sizes.savers(model.settings.truezero))

    def follow_budget(self, root: nn.Module, room: int) -> None:
        self._room = room
        for module in dict.fromkeys((root, self._anatomy.model)):
            runtime.savers[module] = self._before_forward
            self._cleanup.callback(runtime.savers.pop, module, None)
            self._cleanup.enter_context(module.register_forward_pre_hook(_before, prepend=True, with_kwargs=True))

    def _before_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = next(
            (each for each in (kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *args) if each is not None), None
        )
        if not isinstance(given, Tensor) or torch_private.in_backward():
            return
        tokens = -(-given.shape[:2].numel() // self._settings.truezero.sequence_parallel)
        allowed = self._sizes.savers(self._settings.truezero, default=True)
        sizes = self._sizes if is_grad_enabled() else self._sizes._replace(depth=0)
        checkpointing = any(getattr(block, "gradient_checkpointing", False) for block in self._anatomy.blocks)
        needed = sizes.needed_savers(tokens, self._room, self.on, allowed, checkpointing=checkpointing)
        if added := [name for name in needed.names if name not in self.on.names]:
            log.inform(f"{tokens:,} tokens on a rank would exceed the memory budget. Turning on {', '.join(added)}.")
            self._turn_on(needed)

    def _turn_on(self, savers: Savers) -> None:
        if savers.names and runtime.world.device.type == "cpu":
            return_freed_memory()
        if self._loss:
            self._loss.tokens = savers.chunked_loss
        self._offload.is_on = savers.offload_activations
        if savers.tiled_mlp and not self.on.tiled_mlp:
            self._tile(savers.tiled_mlp)
        self.on = savers

    def _tile(self, tokens: int) -> None:
        anatomy = self._anatomy
        try:
            with self.unsplit(), survey.trial_runs(anatomy.model, self._settings.autocast_dtype):
                modules = find_tileable(anatomy)
        except TruezeroError:
            raise
        except Exception as error:  # Whatever the model's own code raises.
            name = type(anatomy.decoder).__name__
            log.warn(f"tiled_mlp has no effect, since {name} fails on a trial batch of token ids ({error!r}).")
            return
        if all(type(module).__name__.endswith("Norm") for module in modules) and self._settings.expert_ranks == 1:
            log.warn(
                f"tiled_mlp finds no MLP in {type(anatomy.blocks[0]).__name__} that is a module of its own and treats "
                "each token alone. That part is computed whole."
            )
        for module in modules:
            TiledForward(module, tokens).install(self._cleanup, module)


@torch_private.never_compiled
def _before(module: nn.Module, args: Any, kwargs: Any) -> None:
    if action := runtime.savers.get(module):
        action(args, kwargs)
