"""Turns on chunks, tiles and offloading before a language model's batch would exceed the memory budget."""

from typing import Any

import torch
from torch import Tensor

from truezero import log
from truezero.config.memory import ActivationPolicy
from truezero.device_memory import memory_in_use
from truezero.features.memory.activation_size import MicroBatch, ModelSizes
from truezero.features.memory.estimate import estimate
from truezero.features.memory.ladder import plan_memory
from truezero.features.memory.tracing import Trace
from truezero.sharding.model import ShardedModel
from truezero.transforms.base.forward_call import tokens_of
from truezero.transforms.chunks_and_tiles import ChunksAndTiles
from truezero.transforms.tokens.setup import source_of


class BatchFitter:
    """Predicts each forward pass's peak on one rank, and tightens the `ActivationPolicy` until that fits.

    What it turns on stays on: otherwise a shorter batch could take more memory than a longer one that was measured.
    All three are chosen before the model's call. With compact tokens, the choice of chunks may wait until the decoder
    has run, since only then are the tokens counted.
    """

    def __init__(self, model: ShardedModel, tiles: ChunksAndTiles) -> None:
        self._tiles, self._options = tiles, model.settings.truezero
        self._sizes = ModelSizes.from_config(tiles.parts.config, model.settings.dtype.itemsize)
        self._allowed = ActivationPolicy.of(self._options, self._sizes.width, default=True)
        # The peak apart from activations: estimated at first, and raised by measurements. What is in memory now
        # beside the weights, such as a reference model, is taken to stay.
        state = estimate(model.module, model.settings, model.world.size, Trace())
        self._fixed_bytes = state.peak + max(memory_in_use(model.world.device) - state.weights, 0)
        # This step's largest micro-batch, and the bytes that were predicted for its activations.
        self._largest: tuple[int, MicroBatch | None] = (0, None)
        # The padded batch of the running call, and the share of its tokens that the decoder computes.
        self._padded: MicroBatch | None = None
        self.share = 1.0
        self._source = source_of(model)
        self.is_compact = self._source is not None
        if self._source:
            self._source.watchers.append(self._count)

    def before_model(self, arguments: dict[str, Any], limit: int) -> None:
        self._padded, self.share = None, 1.0
        if (tokens := tokens_of(arguments)) is None:
            return
        slots = -(-tokens.shape[:2].numel() // self._options.sequence_parallel)
        batch = MicroBatch(
            self._sizes if torch.is_grad_enabled() else self._sizes._replace(depth=0),
            tokens=slots,
            checkpointing=any(getattr(block, "gradient_checkpointing", False) for block in self._tiles.parts.blocks),
            allowed=self._allowed,
            logits=0 if self.skips_padded_logits(arguments) else slots,
        )
        if not self.is_compact:
            self._fit(batch, limit)
            return
        if self._policy_for(batch, limit)[1:] != self._tiles.policy[1:]:
            # A batch this large takes so long that a second wait for the device does not show.
            mask, share = arguments.get("attention_mask"), 1.0
            if self._options.remove_padding and isinstance(mask, Tensor) and mask.ndim == 2:
                share = int(mask.count_nonzero()) / mask.numel()
            self._turn_on(batch.scaled(share), limit)
        self._padded = batch

    def skips_padded_logits(self, arguments: dict[str, Any]) -> bool:
        return self.is_compact and self._options.remove_padding and arguments.get("labels") is not None

    def _count(self, slots: int, tokens: int) -> None:
        if self._source and self._source.has_causal_blocks:  # Other blocks may compute the padded batch.
            self.share = tokens / slots

    def after_decoder(self, limit: int) -> None:
        batch, self._padded = self._padded, None
        if batch:
            self._fit(batch.scaled(self.share), limit, only_chunks=True)

    def _fit(self, batch: MicroBatch, limit: int, *, only_chunks: bool = False) -> None:
        self._turn_on(
            batch._replace(allowed=ActivationPolicy(batch.allowed.chunked_loss)) if only_chunks else batch, limit
        )
        if (nbytes := batch.nbytes(self._tiles.policy)) > self._largest[0]:
            self._largest = nbytes, batch

    def _policy_for(self, batch: MicroBatch, limit: int) -> ActivationPolicy:
        policy = self._tiles.policy
        return plan_memory(limit, self._fixed_bytes + batch.nbytes(policy), policy, batch).policy

    def _turn_on(self, batch: MicroBatch, limit: int) -> None:
        policy = self._policy_for(batch, limit)
        if added := ", ".join(name for name in policy.names if name not in self._tiles.policy.names):
            log.inform(f"{batch.tokens:,} tokens on a rank would exceed the memory budget. Turning on {added}.")
            self._tiles.turn_on(policy)

    def needs_to_save_more(self, peak: int, limit: int) -> bool:
        """Correct the prediction by a measured `peak`. True if this step's batches then need a stricter policy."""
        predicted, batch = self._largest
        if batch is None:
            return False
        self._fixed_bytes, policy = max(self._fixed_bytes, peak - predicted), self._tiles.policy
        return plan_memory(limit, peak, policy, batch).policy != policy

    def end_step(self) -> None:
        self._largest = 0, None
