"""Turns `chunked_loss` and `tiled_mlp` on for a language model."""

import contextlib
from collections.abc import Callable

from truezero import log
from truezero.config.memory import ActivationPolicy
from truezero.core.runtime import runtime
from truezero.core.storage import return_freed_memory
from truezero.errors import TruezeroError
from truezero.sharding.model import ShardedModel
from truezero.transforms.base import probe
from truezero.transforms.base.model_parts import ModelParts
from truezero.transforms.base.proof import proof_of
from truezero.transforms.chunked_loss import ChunkedLoss
from truezero.transforms.tiled_attention import tile_attention
from truezero.transforms.tiled_mlp import TiledMLPs, find_tileable


class ChunksAndTiles:
    """Applies an `ActivationPolicy` to one model: the config's at first, and a stricter one if a budget needs it."""

    def __init__(self, model: ShardedModel, parts: ModelParts, cleanup: contextlib.ExitStack) -> None:
        self.parts, self._settings, self._cleanup = parts, model.settings, cleanup
        self._proof = proof_of(model)
        only_labels = model.settings.truezero.remove_padding
        self._loss = None if parts.head is None else ChunkedLoss(parts, self._proof, cleanup, only_labels=only_labels)
        # Around the probe, which one rank may run alone.
        self.unsplit: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self.policy = ActivationPolicy()
        self.turn_on(ActivationPolicy.of(model.settings.truezero, parts.config.hidden_size))

    def turn_on(self, policy: ActivationPolicy) -> None:
        """One rank may call this alone, before a forward pass. What is on must stay on."""
        if policy.names and runtime.world.device.type == "cpu":
            return_freed_memory()
        if self._loss:
            self._loss.set_chunks(policy.chunked_loss)
        if policy.tiled_mlp and not self.policy.tiled_mlp:
            self._tile(policy.tiled_mlp)
        self.policy = policy

    def _tile(self, tokens: int) -> None:
        parts = self.parts
        try:
            with self.unsplit(), probe.trial_runs(parts.model, self._settings.autocast_dtype):
                modules = find_tileable(parts)
        except TruezeroError:
            raise
        except Exception as error:  # Whatever the model's own code raises.
            name = type(parts.decoder).__name__
            log.warn(f"tiled_mlp has no effect, since {name} fails on a trial batch of token ids ({error!r}).")
            return
        if all(type(module).__name__.endswith("Norm") for module in modules) and self._settings.expert_ranks == 1:
            log.warn(
                f"tiled_mlp finds no MLP in {type(parts.blocks[0]).__name__} that is a module of its own and treats "
                "each token alone. That part is computed whole."
            )
        tile_attention(parts.blocks, tokens, self._cleanup)
        self._proof.add(TiledMLPs(modules, tokens, self._cleanup))
