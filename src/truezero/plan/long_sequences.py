"""The memory that activations take with and without the long-sequence settings, from a transformer's sizes.

The engine needs this before the first step, when nothing has been measured. It counts no attention matrix, and so
holds for flash attention and for sdpa without a mask.
"""

import bisect
from typing import Any, NamedTuple

# Tensors of the size of the hidden states that one block keeps for backward: with whole norms, and with tiled ones.
_SAVED_BY_BLOCK, _SAVED_BY_TILED_BLOCK = 14, 8
# And those that exist for a moment in its backward.
_TEMPORARY, _TEMPORARY_WHEN_TILED = 6, 3
_FEWEST_TOKENS = 256


class Savers(NamedTuple):
    """The settings that save memory. The first two are tokens at a time, and 0 is off."""

    chunked_loss: int = 0
    tiled_mlp: int = 0
    offload_activations: bool = False

    @property
    def names(self) -> list[str]:
        return [name for name, value in zip(self._fields, self, strict=True) if value]


class Transformer(NamedTuple):
    width: int
    # Of the MLP, or of all the experts that one token goes to.
    inner: int
    depth: int
    vocabulary: int
    # Bytes in a number that the model computes with.
    itemsize: int

    @classmethod
    def from_config(cls, config: Any, itemsize: int) -> "Transformer":
        width = config.hidden_size
        dense = _largest(getattr(config, "intermediate_size", None)) or 4 * width
        of_expert = _largest(getattr(config, "moe_intermediate_size", None)) or dense
        routed = _largest(getattr(config, "num_experts_per_tok", None)) * (of_expert + width // 2)
        return cls(width, max(dense, routed), config.num_hidden_layers, config.vocab_size, itemsize)

    def savers(self, options: Any, default: bool = False) -> Savers:
        """From the config's `truezero` block. `default` is for the keys that it leaves out.

        `true` picks sizes at which a tile takes about as much memory as its weights, so the products stay efficient.
        """
        usual = max(self.width // 2, _FEWEST_TOKENS), max(2 * self.width, _FEWEST_TOKENS), True
        given = (default if (option := getattr(options, name)) is None else option for name in Savers._fields)
        return Savers(*(size if option is True else option for option, size in zip(given, usual, strict=True)))  # type: ignore[arg-type]

    def activation_bytes(self, tokens: int, savers: Savers, *, checkpointing: bool) -> int:
        """The peak, for `tokens` on one rank."""
        hidden = tokens * self.width * self.itemsize
        in_mlp = min(savers.tiled_mlp or tokens, tokens) * self.inner * self.itemsize
        is_tiled = 0 < savers.tiled_mlp < tokens
        saved = _SAVED_BY_TILED_BLOCK * hidden if is_tiled else _SAVED_BY_BLOCK * hidden + 4 * in_mlp
        temporary = _TEMPORARY_WHEN_TILED * hidden + 6 * in_mlp if is_tiled else max(_TEMPORARY * hidden, 2 * in_mlp)
        # The logits, and in fp32 their log-softmax and two gradients.
        loss = min(savers.chunked_loss or tokens, tokens) * self.vocabulary * (self.itemsize + 12) + 4 * hidden
        # Chunks keep a copy of the head's weights, and sum its gradient in fp32.
        loss += self.vocabulary * self.width * (self.itemsize + 4) * (0 < savers.chunked_loss < tokens)
        waiting = 0 if savers.offload_activations else self.depth * (hidden if checkpointing else saved)
        return waiting + max(loss, saved + temporary)

    def needed_savers(self, tokens: int, room: int, enabled: Savers, allowed: Savers, *, checkpointing: bool) -> Savers:
        """Add those of `allowed` to `enabled`, the cheapest first, until the activations fit into `room` bytes."""
        chosen = enabled
        for name, value in zip(allowed._fields, allowed, strict=True):
            needs = self.activation_bytes(tokens, chosen, checkpointing=checkpointing)
            if needs > room and tokens > max(value, _FEWEST_TOKENS):
                chosen = chosen._replace(**{name: value})  # type: ignore[arg-type]
        return chosen

    def most_tokens(self, room: int, savers: Savers, *, checkpointing: bool) -> int:
        def needs(tokens: int) -> int:
            return self.activation_bytes(tokens, savers, checkpointing=checkpointing)

        return bisect.bisect_right(range(1, 1 << 32), room, key=needs)


def _largest(size: Any) -> int:
    """Some configs have one size for each layer."""
    return max(size, default=0) if isinstance(size, list | tuple) else size or 0
