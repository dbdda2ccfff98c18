"""Gathers a sharded parameter when a script uses it outside its unit."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.core.flat_param import ParamInfo
from truezero.core.runtime import info_of, runtime
from truezero.core.sharded_parameter import ShardedParameter, raw_data
from truezero.core.subclasses import is_wrapper
from truezero.core.unsharded import Precision
from truezero.semantics.parts import parts_of
from truezero.semantics.writes import writes_of
from truezero.torch_private import map_instances

# The placeholder answers these truthfully.
_METADATA = frozenset(
    {
        *("__dir__", "__hash__", "__len__", "dim", "element_size", "get_device", "ndimension", "nelement", "numel"),
        *("size", "is_complex", "is_conj", "is_floating_point", "is_inference", "is_same_size", "is_signed"),
        *("register_hook", "register_post_accumulate_grad_hook", "requires_grad_", "retain_grad", "result_type"),
        *("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros", "_has_compatible_shallow_copy_type"),
        *("empty_like", "full_like", "ones_like", "rand_like", "randn_like", "zeros_like", "_is_view"),
    }
)
# These read the values of their later arguments.
_FILLS = frozenset({"full_like", "new_full", "new_tensor"})
_LAYOUT = frozenset({"dim_order", "is_contiguous", "is_neg", "storage_offset", "stride"})
_CONVERSIONS = frozenset({"bfloat16", "cpu", "cuda", "double", "float", "half", "to", "type"})
_ADDRESSES = frozenset({"data_ptr", "storage", "untyped_storage"})
# These change the tensor object and not its values, so a temporary alias cannot stand in for it.
_CHANGES_OF_THE_OBJECT = frozenset(
    {
        *("__set__", "as_strided_", "requires_grad_", "resize_", "resize_as_", "share_memory_", "squeeze_"),
        *("swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"),
    }
)
_PROPERTIES_WITH_VALUES = frozenset({"H", "T", "__cuda_array_interface__", "data", "imag", "mH", "mT", "real"})


class GatherOnUse(ShardedParameter):
    """Mixed into the class of a sharded parameter. It unshards the parameter around each operation on it."""

    __slots__ = ()

    @classmethod
    @torch_private.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _on_use(func, args, kwargs or {})

    # torch does not show these four to `__torch_function__`.

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _on_use(lambda whole: whole.__deepcopy__(memo), (self,), {})

    def as_subclass(self, cls: type) -> Any:
        return _on_use(lambda whole: whole.as_subclass(cls), (self,), {})

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        return _on_use(lambda whole, *rest, **named: whole.set_(*rest, **named), (self, *args), kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _on_use(lambda whole: whole.__reduce_ex__(protocol), (self,), {})


class DeferredDetach(GatherOnUse, Tensor):
    """`detach()` of a sharded parameter that is gathered only while it is used: in a `state_dict()`, or under `Init`.

    Loaders want only the keys, and RL trainers only the adapters. Neither must bring the whole model onto every rank.
    An 8-bit layer's alias of its weight is one too, and stays one for as long as the layer lives.
    """

    source: nn.Parameter
    # Keeps the values gathered once their address has been taken, as savers do to find tied weights.
    alias: Tensor
    # The entries of `state_dict()`s that are still deferred, by id.
    _alive: ClassVar["weakref.WeakValueDictionary[int, DeferredDetach]"] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, info: ParamInfo) -> Tensor:
        deferred = cls.standing_for(info.param, info.placeholder.detach())
        if not info.flat.placement.in_zero_init:
            cls._alive[id(deferred)] = deferred
        return deferred

    @classmethod
    def standing_for(cls, param: nn.Parameter | None, placeholder: Any) -> "DeferredDetach":
        """Turn `placeholder` in place into a `DeferredDetach` of `param`."""
        placeholder.__class__, placeholder.source = cls, param
        return placeholder

    @classmethod
    def materialize_all(cls, of: Iterable[nn.Parameter] | None = None) -> None:
        """Gather the entries for good: before a parameter's data is replaced, and before the process group ends."""
        if cls._alive:
            chosen = None if of is None else set(map(id, of))
            for deferred in [*cls._alive.values()]:
                if chosen is None or id(deferred.source) in chosen:
                    deferred.materialize()

    @classmethod
    def materialize_entries(cls, values: Iterable[object]) -> None:
        """Gather for good those of `values` that are entries of a `state_dict()`."""
        for value in values:
            if isinstance(value, cls) and id(value) in cls._alive:
                value.materialize()

    def materialize(self) -> None:
        """Become a plain alias of the weight, for good."""
        source, info = self.source, info_of(self.source)
        with unsharded([info] if info else []), torch_private.unobserved():
            self._alive.pop(id(self), None)
            for name in ("source", "alias"):
                vars(self).pop(name, None)
            self.__class__ = Tensor  # type: ignore[assignment]
            raw_data.__set__(self, raw_data.__get__(source))
            if info:
                writes_of(info.flat).remember_alias(info, self)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        self.materialize()
        return self.set_(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.clone()  # torch's own would note a temporary's address in `memo`, which the next one may reuse.


@contextlib.contextmanager
def unsharded(infos: Sequence[ParamInfo]) -> Iterator[None]:
    """Inside, the parameters are whole and plain, and writes to them will be found."""
    in_pass = runtime.calls.in_pass()
    flats = (info.flat for info in infos if not info.flat.placement.persistent)
    # An 8-bit layer reads its weight through a `DeferredDetach`. Inside its unit, that must not count as another visit,
    # or the scheduler would learn a wrong order to prefetch in.
    flats = (flat for flat in flats if not (in_pass and flat.placement.packed and flat.is_unsharded))
    needs = {flat: flat.pass_precision if in_pass else Precision.EXACT for flat in flats}
    with contextlib.ExitStack() as stack:
        if needs:
            stack.enter_context(runtime.calls.using(needs, f"using the partitioned parameter {infos[0].name}"))
        for info in () if in_pass else infos:
            writes_of(info.flat).track_alias(info)
        yield
        for info in infos:
            if info.flat.is_unsharded and info.flat.is_aliased(info.index):
                writes_of(info.flat).track_alias(info)


@torch_private.never_compiled
def _on_use(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    is_property = name in ("__get__", "__set__", "__delete__")
    if name in _CHANGES_OF_THE_OBJECT and args and isinstance(args[0], DeferredDetach):
        args[0].materialize()
        return func(*args, **kwargs)
    if name in _METADATA and not (name in _FILLS and torch_private.instances_in(ShardedParameter, (args[1:], kwargs))):
        with torch_private.metadata_only():
            if name == "new_tensor":  # It takes the device from the dispatch keys, which a placeholder adds to.
                args = (args[0].new_empty(0), *args[1:])
            return func(*args, **kwargs)
    if is_property and func.__self__.__name__ not in _PROPERTIES_WITH_VALUES:  # type: ignore[attr-defined]
        with torch_private.subclasses_off():
            return func(*args, **kwargs)
    if name in _LAYOUT:
        if torch_private.compiler_is_looking():  # Its guards read the placeholder's strides directly.
            with torch_private.subclasses_off():
                return func(*args, **kwargs)
        return func(torch.empty(args[0].shape, device="meta"), *args[1:], **kwargs)
    if (
        name in _CONVERSIONS
        and isinstance(args[0], ShardedParameter)
        and not is_wrapper(args[0])
        and (answer := _converts_nothing(func, args, kwargs))
    ):
        return answer[0]
    if func is torch.autograd.grad:
        return _gradients_of(*args, **kwargs)

    sharded = torch_private.instances_in(ShardedParameter, (args, kwargs))
    params = [value.source if isinstance(value, DeferredDetach) else value for value in sharded]
    with unsharded([info for param in params for part in parts_of(param).values() if (info := info_of(part))]):
        if name in _ADDRESSES and isinstance(args[0], DeferredDetach):
            args[0].alias = args[0].source.detach()
        if any(isinstance(value, DeferredDetach) for value in sharded):
            args, kwargs = map_instances(DeferredDetach, lambda value: value.source.detach(), (args, kwargs))
        if name == "__dlpack__":  # The capsule would refer to the parameter, which is about to drop these values.
            args = (Tensor.detach(args[0]), *args[1:])
        return func(*args, **kwargs)


def _converts_nothing(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any] | None:
    """The result, if it needs no values, as when `model.to(device)` finds the model there already."""
    if "memory_format" in kwargs or any(isinstance(arg, torch.memory_format) for arg in args[1:]):
        return None
    probe, *rest = map_instances(ShardedParameter, lambda value: value.new_empty(0), args)
    result = func(probe, *rest, **kwargs)
    return (args[0],) if result is probe else (result,) if isinstance(result, str) else None


def _gradients_of(outputs: Any, inputs: Any, **options: Any) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad` for sharded parameters. It needs only their places in the graph, so it gathers nothing."""
    with torch_private.subclasses_off():
        edges = map_instances(ShardedParameter, torch.autograd.graph.get_gradient_edge, tuple(inputs))
    materialize = options.pop("materialize_grads", False)
    found = torch.autograd.grad(outputs, edges, **options)
    pairs = zip(found, inputs, strict=True)
    return tuple(torch.zeros_like(source) if grad is None and materialize else grad for grad, source in pairs)
