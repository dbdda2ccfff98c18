"""Loads rank 0's values into a model that `Init` has partitioned, without first gathering what they replace."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from truezero import torch_private
from truezero.core.flat_param import ParamInfo
from truezero.core.rewrite import by_flat, rewrite
from truezero.core.runtime import info_of, runtime
from truezero.semantics.build import piece_from_rank_0
from truezero.zero.gathered import GatheredParameters

# Rank 0 holds on to the values of about this many elements before it sends them.
_MOST_PENDING = 1 << 27


class Overwriter(TorchFunctionMode):
    """For a loader that runs each module's `_load_from_state_dict` on rank 0, inside `GatheredParameters`.

    That takes a dozen collectives for each weight. `block` stands in for it: rank 0 only notes what torch's loader
    copies, and `flush` scatters many weights after one round. A module that loads in its own way gets the real block.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        custom = (module for module in model.modules() if not torch_private.loads_by_copying(module))
        self._custom = {param for module in custom for param in module.parameters(recurse=False)}
        # The weights of the blocks since the last flush, and on rank 0 the values that were copied to them.
        self._pending: dict[ParamInfo, Tensor | None] = {}
        self._pending_numel = 0

    @contextlib.contextmanager
    def block(self, params: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        infos = None if args or kwargs != {"modifier_rank": 0} else self._plain_infos(params)
        if not infos:
            self.flush()
        for info in infos or ():
            self._pending.setdefault(info, None)
            self._pending_numel += info.shape.numel()
        with self if infos else GatheredParameters(params, *args, **kwargs):
            yield
        if self._pending_numel > _MOST_PENDING:
            self.flush()

    def _plain_infos(self, params: list[nn.Parameter]) -> list[ParamInfo] | None:
        infos = [info for param in params if param not in self._custom and (info := info_of(param))]
        return infos if len(infos) == len(params) and all(map(_is_plain, infos)) else None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and (info := info_of(args[0])) in self._pending:
            self._pending[info] = args[1].expand(info.shape)
            return args[0]
        return func(*args, **(kwargs or {}))

    def flush(self) -> None:
        """All ranks call this."""
        pending, self._pending, self._pending_numel = self._pending, {}, 0
        if not pending:
            return
        own = [values is not None for values in pending.values()]
        has_values = runtime.executor.synchronize(by_flat(pending), "loading weights", own)[0]
        for infos, master in rewrite(info for info, is_given in zip(pending, has_values, strict=True) if is_given):
            with torch_private.unobserved():
                for info in infos:
                    values = pending[info] if runtime.world.rank == 0 else torch.empty(info.shape, device="meta")
                    assert values is not None
                    master[info.piece.in_shard] = piece_from_rank_0(info, values)


def _is_plain(info: ParamInfo) -> bool:
    return info.flat.placement.in_zero_init and not info.flat.placement.packed and not info.flat.open_blocks
