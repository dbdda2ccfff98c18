"""What a script finds in `optimizer.state` in place of the values that other ranks keep."""

import io
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from truezero import torch_private
from truezero.core.flat_param import ParamInfo, TensorSpec
from truezero.core.grad_edits import checksum
from truezero.core.reads import Read
from truezero.core.storage import MemoryTier, fetch, is_bulky, move_to
from truezero.errors import UsageError
from truezero.semantics.proxy import Proxy, Source, fetch_whole

# For each parameter's name, the checksum of each edit that the script has made to its state.
EditLog = dict[str, list[Tensor]]


@dataclass(frozen=True, eq=False)
class StateSource(Source):
    info: ParamInfo
    key: str
    spec: TensorSpec
    # Every rank has the whole tensor.
    is_local: bool
    edits: EditLog = field(repr=False)

    @property
    def name(self) -> str:
        return f"the optimizer's {self.key} of {self.info.name}"

    def metadata(self) -> tuple[torch.Size, torch.dtype, torch.device]:
        return self.spec.shape, self.spec.dtype, torch.device("cpu") if self.spec.on_host else self.info.flat.device

    def _own(self) -> Tensor | None:
        if self.info.state.specs.get(self.key) is not self.spec:
            raise UsageError(f"This tensor, once {self.name}, is gone: it was replaced. To keep state, clone it first.")
        stored = self.info.state.values.get(self.key)
        return None if stored is None else fetch(stored)

    def read(self) -> Tensor:
        own = self._own()
        if self.is_local and own is not None:
            return own.detach().clone(memory_format=torch.contiguous_format).view(self.spec.shape)
        return fetch_whole(self.info, Read(self.info.index, "state", self.key), self.name)

    def write(self, values: Tensor) -> None:
        own = self._own()
        with torch_private.unobserved():
            self.edits.setdefault(self.info.name, []).append(checksum(values).cpu())
            if own is not None:
                own.copy_(values.view(-1)[self.info.piece.in_tensor] if self.spec.is_cut else values)

    def zero(self) -> None:
        own = self._own()
        with torch_private.unobserved():
            self.edits.setdefault(self.info.name, []).append(torch.zeros(2, dtype=torch.float64, device="cpu"))
            if own is not None:
                own.zero_()

    def move(self, device: torch.device) -> None:
        stored, tier = self.info.state.values.get(self.key), self.info.flat.grad.tier
        if is_bulky(stored) and tier.device.type != "cpu":
            with torch_private.unobserved():
                self.info.state.values[self.key] = move_to(MemoryTier(device) if device.type == "cpu" else tier, stored)  # type: ignore[arg-type]

    def for_pickling(self, values: Tensor) -> Tensor:
        return values.cpu()  # `torch.save` keeps every tensor until its end.


class OwnedElsewhere:
    """Stands for an object or a tensor subclass in the state of a parameter that another rank updates."""

    def __init__(self, info: ParamInfo, key: str, kind: str) -> None:
        vars(self).update(info=info, key=key, name=f"the {kind} in the optimizer's {key} of {info.name}")

    def __repr__(self) -> str:
        return f"<{self.name}, which another rank keeps>"

    def _refuse(self, *args: Any) -> NoReturn:
        raise UsageError(
            f"This is {self.name}, which another rank keeps. For a copy, call the optimizer's state_dict(). To change "
            "it, run ZeRO stage 0."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    __setattr__ = __getitem__ = __setitem__ = __len__ = __iter__ = __bool__ = __reduce_ex__ = _refuse


def copy_from_owner(held: OwnedElsewhere) -> Any:
    """Fetch a copy of an object of optimizer state that another rank keeps. One rank alone may call this."""
    pickled = fetch_whole(held.info, Read(held.info.index, "object", held.key), held.name)
    if not len(pickled):
        raise UsageError(f"Cannot copy {held.name} from the rank that keeps it, because it cannot be pickled.")

    def onto_own_device(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=held.info.flat.device)

    return torch.load(io.BytesIO(pickled.cpu().numpy().tobytes()), onto_own_device, weights_only=False)


def fetched(nested: Any) -> Any:
    """`nested` with a real value in place of each proxy and `OwnedElsewhere`. Large tensors go to the host."""

    def real(value: Any) -> Any:
        if isinstance(value, Proxy):
            return value.clone().cpu() if value.ndim else value.clone()
        return copy_from_owner(value) if isinstance(value, OwnedElsewhere) else value

    return torch_private.map_instances(object, real, nested)
