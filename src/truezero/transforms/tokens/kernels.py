"""Attention over one row of tokens, in which each branch's queries attend to the keys of its path from the root.

    transformers' kernel   causal or sliding mask                            any other dense mask
    flash attention        its own variable-length kernel                    (it has none)
    sdpa                   torch's `varlen_attn`, or `cpu_varlen` on CPUs    branch by branch
    eager                  branch by branch                                  branch by branch

Each function returns None if it cannot serve a call, and the caller then takes the padded layout.
"""

import dataclasses
import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen

from truezero import torch_private
from truezero.transforms.layout.token_layout import Attention
from truezero.transforms.tokens.cpu_varlen import causal_bias, cpu_varlen
from truezero.transforms.tokens.indexing import Gather
from truezero.transforms.tokens.tree import Branch

# torch 2.11 takes grouped queries without being told.
_GROUPED: dict[str, Any] = dict.fromkeys({"enable_gqa"} & set(inspect.signature(varlen.varlen_attn).parameters), True)


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device, with no wait."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


@dataclasses.dataclass(frozen=True, eq=False)
class Segments:
    """The numbers of queries and of keys of each branch. Its queries are the last of its keys."""

    queries: list[int]
    keys: list[int]
    # The tokens of all paths, end to end.
    key_index: Tensor
    # As variable-length kernels take them.
    query_bounds: Tensor
    key_bounds: Tensor
    # Empty, and as long as the longest path. The compiler would take a plain number for a constant.
    longest: Tensor

    @classmethod
    def of(cls, source: np.ndarray, branches: list[Branch], device: torch.device) -> "Segments":
        paths = [source[row, start:stop] for row, start, _, stop in branches]
        queries, keys = [stop - own for _, _, own, stop in branches], list(map(len, paths))
        query_bounds, key_bounds = (upload(np.cumsum([0, *each], dtype=np.int32), device) for each in (queries, keys))
        longest = torch.empty(max(keys), 0, device=device)
        tensors = (upload(np.concatenate(paths), device), query_bounds, key_bounds, longest)
        return cls(queries, keys, *(torch_private.varying(each, 0) for each in tensors))

    def along_paths(self, tokens: Tensor) -> Tensor:
        """Keys or values, `[1, heads, tokens, head size]`, once for each path that they lie on."""
        if not torch.compiler.is_compiling() and self.queries == self.keys:  # One graph serves both cases.
            return tokens
        return Gather.apply(tokens.squeeze(0).transpose(0, 1), self.key_index).transpose(0, 1).unsqueeze(0)


def kernel_of(attention: Attention, kwargs: dict[str, Any]) -> str | None:
    """The name of one of transformers' own functions, if no keyword gives it a bias or bounds of its own."""
    for name, value in kwargs.items():
        if isinstance(value, Tensor) and name != "position_ids" and (value.ndim > 2 or name.startswith("cu_seq")):
            return None
    if not getattr(attention, "__module__", "").startswith("transformers.") or hasattr(attention, "__wrapped__"):
        return None
    name = getattr(attention, "__name__", "").removesuffix("_attention_forward")
    return name if name in ("sdpa", "eager", "flash") else None


def attend_causally(
    attention: Attention,
    segments: Segments,
    window: int,
    module: Any,
    query: Tensor,  # [1, heads, tokens, head size], as are the key and the value
    key: Tensor,
    value: Tensor,
    /,
    **kwargs: Any,
) -> Tensor | None:
    """`[1, tokens, heads, head size]`, under a causal mask with a sliding `window`, or with none if that is 0."""
    kernel = kernel_of(attention, kwargs)
    if kernel == "flash":  # It takes its window from the keywords, and aligns the last query with the last key.
        bounds = {"cu_seq_lens_q": segments.query_bounds, "cu_seq_lens_k": segments.key_bounds}
        kwargs |= {"max_length_q": len(segments.longest), "max_length_k": len(segments.longest), "position_ids": None}
        key, value = segments.along_paths(key), segments.along_paths(value)
        return attention(module, query, key, value, None, **kwargs | bounds)[0]
    if kernel == "sdpa" and not kwargs.get("dropout") and not kwargs.get("softcap") and key.shape == value.shape:
        device = query.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
        if ((has_kernel := has_varlen_kernel(query, dtype)) or device == "cpu") and not _only_math_is_enabled():
            tensors = (query, segments.along_paths(key), segments.along_paths(value))
            query, key, value = (each.squeeze(0).transpose(0, 1).to(dtype) for each in tensors)
            return _varlen(has_kernel, query, key, value, segments, window, kwargs.get("scaling")).unsqueeze(0)
    if kernel is None or torch.compiler.is_compiling():
        return None
    sizes = zip(segments.queries, segments.keys, strict=True)
    masks = [causal_bias(queries, keys, window, query)[None, None] for queries, keys in sizes]
    return attend_by_branch(attention, segments, masks, module, query, key, value, **kwargs)


def _only_math_is_enabled() -> bool:
    """Scripts choose that kernel for its second derivatives, which a compiled graph does not have anyway."""
    kernels = torch.backends.cuda
    others = (kernels.flash_sdp_enabled, kernels.mem_efficient_sdp_enabled, kernels.cudnn_sdp_enabled)
    return not torch.compiler.is_compiling() and not any(is_enabled() for is_enabled in others)


def has_varlen_kernel(query: Tensor, dtype: torch.dtype) -> bool:
    is_suited = query.is_cuda and dtype.itemsize == 2 and query.shape[3] % 8 == 0 and query.shape[3] <= 192
    return is_suited and torch.version.hip is None and torch.cuda.get_device_capability(query.device)[0] >= 8


def _varlen(
    has_kernel: bool, query: Tensor, key: Tensor, value: Tensor, segments: Segments, window: int, scale: float | None
) -> Any:
    args = (query, key, value, segments.query_bounds, segments.key_bounds)
    if not has_kernel:
        return cpu_varlen(*args, window, scale)[0]
    longest = len(segments.longest)
    return varlen.varlen_attn(*args, longest, longest, scale=scale, window_size=(window - 1, 0), **_GROUPED)


def attend_by_branch(
    attention: Attention,
    segments: Segments,
    masks: list[Tensor],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    /,
    **kwargs: Any,
) -> Tensor:
    """Call the model's own function for each branch, so that soft caps, sinks and dropout stay its own."""
    keys, values = (segments.along_paths(each).split(segments.keys, 2) for each in (key, value))
    calls = zip(query.split(segments.queries, 2), keys, values, masks, strict=True)
    return torch.cat([attention(module, *call, **kwargs)[0] for call in calls], 1)
