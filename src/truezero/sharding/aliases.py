"""Keeps tensors that viewed a parameter before `initialize` viewing it afterwards."""

import contextlib
import gc
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.core.runtime import info_of
from truezero.core.sharded_parameter import raw_data
from truezero.semantics.gather_on_use import unsharded
from truezero.semantics.writes import writes_of


@contextlib.contextmanager
def keeping_aliases(params: Mapping[str, nn.Parameter]) -> Iterator[None]:
    """Point aliases at `params` again after the block has moved them into flats. A cast or move separates them."""
    plain = (param for param in params.values() if type(param) is nn.Parameter and not info_of(param))
    dense = (param for param in plain if param.layout == torch.strided and param.is_contiguous() and param.numel())
    shared = [param for param in dense if torch_private.other_users_of_storage(param)]
    found = list(_aliases(shared)) if shared else []
    yield
    for param, alias, offset in found:
        info = info_of(param)
        if info and not info_of(alias) and (alias.dtype, alias.device) == (info.flat.dtype, info.flat.device):
            with unsharded([info]), torch_private.unobserved():
                writes_of(info.flat).track_alias(info)
                view = info.flat.bound_buffer.views[info.index]
                raw_data.__set__(alias, view.as_strided(alias.shape, alias.stride(), offset))
                writes_of(info.flat).remember_alias(info, alias)


def _aliases(params: list[nn.Parameter]) -> Iterator[tuple[nn.Parameter, Tensor, int]]:
    """Each tensor that views one of `params`, with its offset. torch lists no views, so this scans all objects."""
    by_storage: dict[int, list[nn.Parameter]] = {}
    for param in params:
        if Tensor.untyped_storage(param).resizable():  # If not, NumPy or a mapped file shares it, and cannot follow.
            by_storage.setdefault(torch_private.storage_id(param), []).append(param)
    for alias in [each for each in gc.get_objects() if type(each) is Tensor] if by_storage else ():
        for param in by_storage.get(torch_private.storage_id(alias), ()):
            offset = int(alias.storage_offset() - param.storage_offset())
            last = offset + sum((size - 1) * stride for size, stride in zip(alias.shape, alias.stride(), strict=True))
            if alias.dtype == param.dtype and alias.numel() and offset >= 0 and last < param.numel():
                yield param, alias, offset
