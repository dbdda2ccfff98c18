"""Recognises the masks that transformers makes by the functions that define them, so that none need be read."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from truezero import torch_private
from truezero.semantics.patching import patched
from truezero.transforms.layout.plan import BlockPlan

_MASKING = "transformers.masking_utils"


class MaskOrigin(NamedTuple):
    # 0 for a causal mask, the width of a causal sliding window, or None for any other pattern.
    window: int | None
    # The `[rows, length]` mask of real tokens that it was made from.
    padding: Tensor | None
    version: int


class Masks:
    """Knows the masks that were made inside `recording`, for as long as they live."""

    def __init__(self, blocks: Mapping[str, BlockPlan]) -> None:
        self._blocks, self._origins = blocks, WeakIdKeyDictionary()
        # While this is set, transformers does not wait for the device to learn whether it could do without a mask.
        self.has_layout = False
        # Every window that a block has had.
        self.windows: set[int | None] = set()

    def recording(self) -> contextlib.AbstractContextManager[None]:
        interface = importlib.import_module(_MASKING).AttentionMaskInterface
        look_up = interface.__getitem__
        return patched(interface, "__getitem__", lambda *args: functools.partial(self._make, look_up(*args)))

    def _make(self, make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if args or getattr(make, "__module__", None) != _MASKING:
            return make(*args, **kwargs)
        window = _window_of(kwargs.get("mask_function"), kwargs.get("local_size"))
        if self.has_layout and kwargs.get("attention_mask") is not None:
            kwargs["allow_is_causal_skip"] = False
        if (mask := make(**kwargs)) is not None:
            if isinstance(mask, Tensor) and mask.ndim == 4:
                torch_private.varying(mask, 2, 3)
            # Flash attention's mask is the padding itself, which as a value would keep its own entry alive.
            padding = kwargs.get("attention_mask")
            self._origins[mask] = MaskOrigin(window, padding.clone() if padding is mask else padding, _version_of(mask))
        return mask

    def origin_of(self, mask: Any) -> MaskOrigin | None:
        """None also if the mask has been edited since."""
        origin = self._origins.get(mask) if hasattr(mask, "shape") else None
        return origin if origin and origin.version == _version_of(mask) else None

    def of_block(self, name: str, arguments: dict[str, Any]) -> Any:
        return arguments.get(self._blocks[name].mask_argument or "")

    def window_of(self, name: str, arguments: dict[str, Any]) -> int | None:
        """The window of the mask that a block hands to its attention. No mask at all leaves causality to the kernel."""
        window = None
        if self._blocks[name].mask_argument:
            mask = self.of_block(name, arguments)
            window = 0 if mask is None else origin.window if (origin := self.origin_of(mask)) else None
        self.windows.add(window)
        return window


def _version_of(mask: Any) -> int:
    return torch_private.version_of(mask) if isinstance(mask, Tensor) and not mask.is_inference() else 0


def _window_of(function: Any, size: int | None) -> int | None:
    masking = importlib.import_module(_MASKING)
    if function is masking.causal_mask_function:
        return 0
    return size if size and _is_same(function, masking.sliding_window_causal_mask_function(size)) else None


def _is_same(first: Any, second: Any) -> bool:
    """Compares functions by their code and by what they enclose."""
    if isinstance(second, tuple):
        return isinstance(first, tuple) and len(first) == len(second) and all(map(_is_same, first, second))
    if not callable(second):
        return type(first) is type(second) and first == second
    return getattr(first, "__code__", None) is second.__code__ and _is_same(_enclosed(first), _enclosed(second))


def _enclosed(function: Any) -> tuple[Any, ...]:
    return tuple(cell.cell_contents for cell in function.__closure__ or ())


def is_dense(mask: Any, rows: int, length: int) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 4 and len(mask) in (1, rows) and mask.shape[2:] == (length, length)


def allowed_by(mask: Tensor) -> Tensor:
    """`[rows, queries, keys]`: where any head may attend under a dense mask."""
    return (mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min).any(1)


def reach_of(mask: Tensor, rows: int) -> Tensor:
    """`[rows, length]`: the last column that each slot attends to under a dense mask."""
    return (mask.shape[3] - 1 - allowed_by(mask).flip(2).byte().argmax(2)).expand(rows, -1)
