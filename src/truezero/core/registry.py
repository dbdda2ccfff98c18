"""Finds the `ParamInfo` of a parameter, without setting any attribute on the parameter."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator

from torch import Tensor, nn

from truezero.core.flat_param import FlatParam, FlatState, ParamInfo
from truezero.core.sharded_parameter import bind, raw_data, raw_grad
from truezero.torch_private import subclasses_off, view_base


class Registry:
    """All managed parameters of the process. It frees a flat when the last of its parameters has gone."""

    def __init__(self, on_freed: Callable[[FlatParam], None]) -> None:
        self._on_freed = on_freed
        self._infos: dict[int, ParamInfo] = {}
        self._watchers: dict[int, weakref.ref[nn.Parameter]] = {}
        # Gathered weights by the id of their storage, so that a view of one is recognised too.
        self.bound_views: dict[int, ParamInfo] = {}

    @property
    def is_empty(self) -> bool:
        return not self._watchers

    def __iter__(self) -> Iterator[ParamInfo]:
        return iter([*self._infos.values()])

    def get(self, param: object) -> ParamInfo | None:
        return self._infos.get(id(param))

    def owner_of(self, tensor: Tensor) -> ParamInfo | None:
        """The parameter that `tensor` is, or that autograd knows it as a view of."""
        with subclasses_off():
            return self.get(tensor) or self.get(view_base(tensor))

    def add(self, flat: FlatParam) -> None:
        """The parameters of `flat` leave the flats that they were in."""
        for info in flat.infos:
            assert info.param is not None
            key, earlier = id(info.param), self.get(info.param)
            self._infos[key] = info
            self._watchers[key] = weakref.ref(info.param, functools.partial(self._on_deleted, key))
            if earlier:
                info.was_trained = earlier.was_trained
                self._vacate(earlier)

    def release(self, param: nn.Parameter, values: Tensor) -> None:
        """Make `param` an ordinary parameter with these values, for good."""
        bind(param, values)
        self._remove(id(param))

    @contextlib.contextmanager
    def unmanaged(self, info: ParamInfo, values: Tensor, gradient: Tensor | None) -> Iterator[nn.Parameter]:
        """Inside, the parameter is an ordinary one with these values and this gradient."""
        param = info.param
        assert param is not None
        with subclasses_off():
            own_class, own_values = type(param), raw_data.__get__(param)
        del self._infos[id(param)]
        try:
            bind(param, values)
            raw_grad.__set__(param, gradient)
            yield param
        finally:
            raw_grad.__set__(param, None)
            bind(param, own_values)
            param.__class__, self._infos[id(param)] = own_class, info
            info.flat.writes.accept_version(info)

    def _on_deleted(self, key: int, _: object, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting():  # At exit, the globals of any module may be gone already.
            self._remove(key)

    def _remove(self, key: int) -> None:
        del self._watchers[key]
        self._vacate(self._infos.pop(key))

    def _vacate(self, info: ParamInfo) -> None:
        info.forget_param()
        flat = info.flat
        if all(other.param is None for other in flat.infos):
            if flat.state is not FlatState.FREED:
                flat.free()
            self._on_freed(flat)
