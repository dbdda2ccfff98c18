"""An amount of device memory as users write it, and the settings that make activations take less of it."""

import contextlib
import re
from typing import Any, NamedTuple

import pydantic

# The share of device memory that may be filled. The rest is for the CUDA context, NCCL's buffers and fragmentation.
USABLE_SHARE = 0.9
# A smaller number with no unit was surely meant as gigabytes or as a share.
_FEWEST_BARE_BYTES = 1 << 20
# No chunk or tile that the engine chooses has fewer tokens.
FEWEST_TOKENS = 256


class MemoryAmount(NamedTuple):
    nbytes: int = 0
    # The share of the device's memory, from 0 to 1.
    share: float = 0.0

    def in_bytes(self, total: int) -> int:
        return self.nbytes or int(self.share * total)


class ActivationPolicy(NamedTuple):
    """The settings that save activation memory, cheapest first. The first two are tokens at a time, and 0 is off."""

    chunked_loss: int = 0
    tiled_mlp: int = 0
    offload_activations: bool = False

    @classmethod
    def of(cls, options: Any, width: int, default: bool = False) -> "ActivationPolicy":
        """From the config's `truezero` block and the model's `width`. `default` is for the keys that it leaves out.

        `true` picks sizes at which a tile takes about as much memory as its weights, so the products stay efficient.
        """
        usual = max(width // 2, FEWEST_TOKENS), max(2 * width, FEWEST_TOKENS), True
        given = (default if (option := getattr(options, name)) is None else option for name in cls._fields)
        return cls._make(size if option is True else option for option, size in zip(given, usual, strict=True))

    @property
    def names(self) -> list[str]:
        return [name for name, value in zip(self._fields, self, strict=True) if value]


def decimal_size(nbytes: int) -> str:
    unit, power = next((each for each in (("GB", 9), ("MB", 6)) if nbytes >= 10 ** each[1]), ("kB", 3))
    return f"{nbytes / 10**power:.1f} {unit}"


def parse_size(text: str) -> int | None:
    """The bytes in a size with its unit, such as "72GB", or None if `text` is anything else."""
    # pydantic reads as far as it can, and would take "1,5GB" for one byte and "7.2.1GB" for seven.
    if re.fullmatch(r"(\d+|\d*\.\d+) *[a-zA-Z]+", text.strip()):
        with contextlib.suppress(ValueError, OverflowError):
            return int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(text))
    return None


def parse_amount(given: Any) -> MemoryAmount:
    """From "72GB", "24 GiB", "90%" or a number of bytes."""
    text = str(given).strip()
    try:
        if text.endswith("%") and 0 < float(text[:-1]) <= 100:
            return MemoryAmount(share=float(text[:-1]) / 100)
        if nbytes := parse_size(text):
            return MemoryAmount(nbytes)
        if float(text) >= _FEWEST_BARE_BYTES:
            return MemoryAmount(int(float(text)))
    except (ValueError, OverflowError):
        pass
    raise ValueError('should be a size with its unit, such as "72GB" or "24GiB", or a share such as "90%"')
