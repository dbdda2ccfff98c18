"""How one batch's tokens are divided among a group, and tensors of which each rank has only its slice."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from truezero import torch_private
from truezero.execution.runtime import runtime
from truezero.parallel.deferred import Deferred, Operation
from truezero.parallel.randomness import OwnRandomNumbers
from truezero.parallel.sequence.exchange import Cut, exchange

# The keyword under which the `Slicing` travels with the model's `**kwargs`, from the decoder down to the attention
# function. So a checkpoint's recomputation finds it, and other models, vision towers and generation never see it.
KEYWORD = "truezero_slicing"


class Slicing(NamedTuple):
    ranks: tuple[int, ...]
    # This rank's place among them.
    place: int
    # The rank at place i has the tokens from `bounds[i]` to `bounds[i + 1]`.
    bounds: tuple[int, ...]
    # Inside a block: the whole values of the arguments that were sliced for it, by name.
    unsliced: dict[str, Any]

    @property
    def length(self) -> int:
        return self.bounds[-1]

    @property
    def own_length(self) -> int:
        return self.bounds[self.place + 1] - self.bounds[self.place]

    def own(self, whole: Tensor, dim: int) -> Tensor:
        if isinstance(whole, Sliced) and whole.is_untouched and whole.along == dim:
            return whole.local
        return whole.narrow(dim, self.bounds[self.place], self.own_length)

    def gather(self, local: Tensor, dim: int, what: str) -> Tensor:
        everything = Cut.everything(dim, self.own_length, len(self.ranks))
        return exchange([local], [everything], [Cut.at(dim, self.bounds)], self.ranks, what)[0]

    def sum(self, value: Tensor, what: str) -> Tensor:
        everything = Cut.everything(0, value.numel(), len(self.ranks))
        return exchange([value.reshape(-1)], [everything], [everything], self.ranks, what)[0].view(value.shape)

    @torch_private.never_compiled
    def as_whole(self, local: Tensor, dim: int) -> Tensor:
        return _AsWhole.apply(local, self, dim)

    def own_random_numbers(self) -> OwnRandomNumbers:
        """Scripts give all ranks one seed, and every slice would then get the same dropout mask."""
        return OwnRandomNumbers(runtime.world.device, self.place)


def token_dim(tensor: Tensor, length: int) -> int | None:
    """The dimension that runs over the tokens, in transformers' layouts: `[..., L]` for ids, else `[..., L, D]`."""
    is_ids = tensor.ndim == 1 or not (tensor.is_floating_point() or tensor.is_complex())
    candidates = (tensor.ndim - 1,) if is_ids else (tensor.ndim - 2, 1)
    return next((dim for dim in candidates if 0 <= dim < tensor.ndim and tensor.shape[dim] == length), None)


def slice_arguments(arguments: dict[str, Any], slicing: Slicing) -> dict[str, Any]:
    """Of a block's arguments, those with a value for each token, sliced. Masks and document bounds stay whole."""
    sliced: dict[str, Any] = {}
    for name, value in arguments.items():
        if name == KEYWORD or name.startswith(("cu_seq", "seq_idx")) or name.endswith(("mask", "labels", "bias")):
            continue
        found: list[Tensor] = []

        def own(tensor: Tensor, found: list[Tensor] = found) -> Tensor:
            if (dim := token_dim(tensor, slicing.length)) is None:
                return tensor
            found.append(tensor)
            return slicing.own(tensor, dim)

        value = torch_private.map_instances(Tensor, own, value)
        if found:
            sliced[name] = value
    return sliced


class Sliced(Deferred):
    """What the model's code between the blocks sees. Reading its values is an all-gather."""

    local: Tensor
    slicing: Slicing
    along: int

    @property
    def is_untouched(self) -> bool:
        """Whether `local` may be used. A reentrant checkpoint attaches its graph to this wrapper and not to `local`."""
        with torch_private.subclasses_off():
            return super().is_untouched and (self.local.requires_grad or not self.requires_grad)

    def compute(self) -> Tensor:
        return self.slicing.gather(self.local, self.along, "hidden states")

    def then(self, operation: Operation) -> Tensor:
        result = operation(self.local)
        return self if result is self.local else self.slicing.as_whole(result, self.along)

    def requires_grad_(self, mode: bool = True) -> Tensor:  # type: ignore[override]
        """transformers calls this on a frozen embedding's output, for the sake of reentrant checkpoints."""
        self.local.requires_grad_(mode)
        if not self.is_untouched:
            return self.whole().requires_grad_(mode)
        with torch_private.subclasses_off():
            return Tensor.requires_grad_(self, mode)


class _AsWhole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, slicing: Slicing, dim: int) -> Tensor:
        ctx.slicing, ctx.dim = slicing, dim
        made = Sliced.like((*local.shape[:dim], slicing.length, *local.shape[dim + 1 :]), local.dtype, local.device)
        made.local, made.slicing, made.along = local, slicing, dim
        return made

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        slicing, what = ctx.slicing, "the gradient of hidden states"
        own = Cut.everything(ctx.dim, slicing.own_length, len(slicing.ranks))
        return exchange([gradient], [Cut.at(ctx.dim, slicing.bounds)], [own], slicing.ranks, what)[0], None, None
