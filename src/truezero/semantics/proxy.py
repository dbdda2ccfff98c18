"""A tensor whose values are spread over the ranks. It fetches them when used, and passes in-place changes on."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from truezero import torch_private
from truezero.core.flat_param import ParamInfo
from truezero.core.reads import Read
from truezero.core.runtime import runtime
from truezero.distributed.coordinator import Phase
from truezero.errors import UsageError
from truezero.torch_private import instances_in, map_instances

Selection = Callable[[Tensor], Tensor]
# torch's own method, beneath the one that `semantics.views` puts on Tensor.
raw_storage = Tensor.untyped_storage


class Source(abc.ABC):
    """What a `Proxy` stands for. Sources of the same tensor compare equal."""

    # Whether all ranks must call `write` if one does.
    is_written_together = False

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """The tensor's name in messages, such as "the gradient of head.weight"."""

    @abc.abstractmethod
    def metadata(self) -> tuple[torch.Size, torch.dtype, torch.device]: ...

    @abc.abstractmethod
    def read(self) -> Tensor:
        """A contiguous copy of the values. Its dtype may be wider than the one that the script sees."""

    @abc.abstractmethod
    def write(self, values: Tensor) -> None:
        """Take back what `read` gave, after the script has changed it."""

    def before_edit(self, operator: str, operands: Sequence[Any], values: Tensor) -> None:  # noqa: B027
        """Called before `operator`, with `operands` as its other arguments, changes the `values` from `read`."""

    def zero(self) -> None:
        self.write(self.read().zero_())

    def move(self, device: torch.device) -> None:  # noqa: B027
        """The script has assigned values on `device` to `.data`, as RL frameworks do to clear an accelerator."""

    def for_pickling(self, values: Tensor) -> Tensor:
        return values


def fetch_whole(info: ParamInfo, read: Read, name: str) -> Tensor:
    """Ask the other ranks, once they have made the edits that this one has made."""
    activity = f"reading {name}"
    with runtime.executor.guard.held(activity):
        runtime.executor.wait_for_peers(activity)
        with runtime.calls.scope(Phase.AFTER_USE, activity):
            whole = runtime.executor.read(info.flat, read)
    if whole is None:
        raise UsageError(f"Cannot read {name}: some ranks have removed or replaced it. Do that on all ranks alike.")
    return whole


class Proxy(Tensor):
    """A source, or a view of it. Each operator runs on a fetched copy, and what it has changed is written back."""

    __torch_function__ = torch_private.no_torch_function  # type: ignore[assignment]
    source: Source
    # Takes the whole to this view of it; None if this is the whole.
    selection: Selection | None

    @staticmethod
    def __new__(cls: Any, source: Source, selection: Selection | None = None) -> Any:
        shape, dtype, device = source.metadata()
        with torch_private.unobserved():
            like = torch.empty(shape, dtype=dtype, device="meta")
            like = selection(like) if selection else like
        with torch.inference_mode(False):
            view = torch_private.hollow_tensor(cls, like, device)
        view.source, view.selection = source, selection
        return view

    def _of(self, whole: Tensor) -> Tensor:
        """This proxy's view of the fetched tensor."""
        return self.selection(whole) if self.selection else whole

    def _viewed(self, action: Callable[[Tensor], Any]) -> Any:
        """The proxy, or the list of proxies, for the result of a view operator. Nothing is fetched."""
        shape, dtype, _ = self.source.metadata()
        parts = action(self._of(torch.empty(shape, dtype=dtype, device="meta")))
        if isinstance(parts, Tensor):
            return Proxy(self.source, lambda whole: action(self._of(whole)))
        return [self._viewed(lambda tensor, at=at: action(tensor)[at]) for at in range(len(parts))]  # type: ignore[misc]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, Proxy):
            if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
                return Proxy(first.source, first.selection)
            if func is torch.ops.aten.resize_.default and tuple(args[1]) == first.shape:  # As `out=` does.
                return first
            if torch.Tag.inplace_view in func.tags:
                first._refuse(f"{func.__name__} would change the shape, strides or memory of")
            if func.is_view and not func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
                return first._viewed(lambda tensor: func(tensor, *args[1:], **kwargs))
            if func.is_view:  # Such as `to` or `reshape`, which arrive whole in inference mode and may copy.
                return func.decompose(*args, **kwargs)
            if func is torch.ops.aten.zero_.default and first.selection is None:
                first.source.zero()
                return first
        return _run(func, args, kwargs)

    def _refuse(self, what: str) -> NoReturn:
        raise UsageError(
            f"{what} {self.source.name}, which is partitioned over the ranks. Work on a clone, and copy_ it back."
        )

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if values.shape != self.shape:
            self._refuse("Assigning .data would change the shape of")
        if self.selection:
            self._refuse("Assigning .data would rebind a view of")
        if not isinstance(values, Proxy) or vars(values) != vars(self):
            self.copy_(values)
        self.source.move(values.device)

    def data_ptr(self) -> int:
        self._refuse("There is no address for")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse("There is no address for")

    def _needs_memory(self, *args: Any) -> Any:
        self._refuse("This method needs the memory of")

    apply_ = map_ = map2_ = share_memory_ = _needs_memory  # type: ignore[assignment]

    def untyped_storage(self) -> Any:
        """A tensor that is `set_` to the storage would crash the process. The compiler only notes its size."""
        return raw_storage(self) if torch_private.read_for_fake_tensor() else self._needs_memory()

    def is_shared(self) -> bool:
        return False

    def numpy(self, *, force: bool = False) -> Any:
        values = self.clone().numpy(force=force)
        values.flags.writeable = False  # A write would be lost.
        return values

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.clone())

    def __format__(self, spec: str) -> str:
        return format(self.clone(), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.source.for_pickling(self.clone()).__reduce_ex__(protocol)


def _run(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Fetch the whole tensor behind each proxy, run the operator on those, and write back the ones that it changed."""
    marked = instances_in(Tensor, torch_private.written_arguments(func, args, kwargs))
    if func.namespace == "c10d" and func is not torch.ops.c10d.send.default:  # Their outputs come first.
        marked += [view for view in instances_in(Proxy, args[0]) if view.source.is_written_together]
    written = dict.fromkeys(tensor.source for tensor in marked if isinstance(tensor, Proxy))
    views = instances_in(Proxy, (args, kwargs))
    is_message = func.namespace == "c10d" and func.overloadpacket.__name__ in torch_private.POINT_TO_POINT
    if is_message and func is not torch.ops.c10d.send.default:
        views[0]._refuse("A message from another rank cannot be received into")
    wholes = {source: source.read() for source in dict.fromkeys(view.source for view in views)}
    # An edit of a 16-bit tensor is made on the fp32 values behind it, unless the operator needs the 16 bits.
    same_kind = all(isinstance(tensor, Proxy) for tensor in marked) and all(
        view.dtype == view.source.metadata()[1] for view in views
    )
    widened = {source.metadata()[1]: wholes[source].dtype for source in written if same_kind}
    for source, whole in wholes.items():
        dtype, device = source.metadata()[1:]
        wholes[source] = whole.to(device, widened.get(dtype, dtype))
    for source in written:
        source.before_edit(func.overloadpacket.__name__, args[1:], wholes[source])
    suspects = [source for source in wholes if source not in written and torch_private.may_write_unmarked(func)]
    before = {source: wholes[source].clone() for source in suspects}
    originals: dict[int, Tensor] = {}

    def real(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Proxy):
            return tensor.to(widened.get(tensor.dtype, tensor.dtype))
        originals[id(values := tensor._of(wholes[tensor.source]))] = tensor
        return values

    real_args, real_kwargs = map_instances(Tensor, real, (args, kwargs))
    result = func(*real_args, **real_kwargs)
    if func.namespace != "aten" and (written or func.namespace == "c10d") and not is_message:
        torch_private.wait_for_collective(result)
    changed = [source for source, old in before.items() if not torch.equal(_bytes(old), _bytes(wholes[source]))]
    for source in (*written, *changed):
        if wholes[source].shape != source.metadata()[0]:
            raise UsageError(f"{func.__name__} would change the shape of {source.name}.")
        source.write(wholes[source])
    return map_instances(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _bytes(values: Tensor) -> Tensor:
    return values.reshape(-1).view(torch.uint8)
