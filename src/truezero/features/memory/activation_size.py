"""Predicts the memory that activations take under an `ActivationPolicy`, from a transformer's sizes.

The engine needs this before the first step, when nothing has been measured. It counts no attention matrix, and so
holds for flash attention and for sdpa without a mask.
"""

import math
from typing import Any, NamedTuple

from truezero.config.memory import ActivationPolicy

# Tensors of the size of the hidden states that one block keeps for backward: with whole norms, and with tiled ones.
_SAVED_BY_BLOCK, _SAVED_BY_TILED_BLOCK = 14, 8
# And those that exist for a moment in its backward.
_TEMPORARY, _TEMPORARY_WHEN_TILED = 6, 3


class ModelSizes(NamedTuple):
    width: int
    # The inner width of the MLP, or of all the experts that one token goes to.
    inner: int
    depth: int
    vocabulary: int
    # Bytes in a number that the model computes with.
    itemsize: int

    @classmethod
    def from_config(cls, config: Any, itemsize: int) -> "ModelSizes":
        width = config.hidden_size
        dense = _largest(getattr(config, "intermediate_size", None)) or 4 * width
        of_expert = _largest(getattr(config, "moe_intermediate_size", None)) or dense
        routed = _largest(getattr(config, "num_experts_per_tok", None)) * (of_expert + width // 2)
        return cls(width, max(dense, routed), config.num_hidden_layers, config.vocab_size, itemsize)


class MicroBatch(NamedTuple):
    """One forward pass of a language model on one rank."""

    sizes: ModelSizes
    tokens: int
    checkpointing: bool
    # The strictest policy that the config permits.
    allowed: ActivationPolicy
    # The tokens that get logits, if those are more: the head may compute the padding that the decoder has left out.
    logits: int = 0

    def scaled(self, share: float) -> "MicroBatch":
        """The same batch, if the decoder computes only this share of it."""
        return self._replace(tokens=math.ceil(share * self.tokens))

    def nbytes(self, policy: ActivationPolicy) -> int:
        """The peak of its activations."""
        tokens, (width, inner, depth, vocabulary, itemsize) = self.tokens, self.sizes
        hidden = tokens * width * itemsize
        in_mlp = min(policy.tiled_mlp or tokens, tokens) * inner * itemsize
        is_tiled = 0 < policy.tiled_mlp < tokens
        saved = _SAVED_BY_TILED_BLOCK * hidden if is_tiled else _SAVED_BY_BLOCK * hidden + 4 * in_mlp
        temporary = _TEMPORARY_WHEN_TILED * hidden + 6 * in_mlp if is_tiled else max(_TEMPORARY * hidden, 2 * in_mlp)
        # The logits, and in fp32 their log-softmax and two gradients.
        scored = max(tokens, self.logits)
        loss = min(policy.chunked_loss or scored, scored) * vocabulary * (itemsize + 12) + 4 * hidden
        # Chunks keep a copy of the head's weights, and sum its gradient in fp32.
        loss += vocabulary * width * (itemsize + 4) * (0 < policy.chunked_loss < scored)
        waiting = 0 if policy.offload_activations else depth * (hidden if self.checkpointing else saved)
        return waiting + max(loss, saved + temporary)


def _largest(size: Any) -> int:
    """Some configs have one size for each layer."""
    return max(size, default=0) if isinstance(size, list | tuple) else size or 0
