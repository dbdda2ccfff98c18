"""A call of a transformers module that is yet to be made, so that its arguments can be changed by name."""

from collections.abc import Callable
from typing import Any, NamedTuple

from truezero.parallel.anatomy import by_name, replace_arguments


class ForwardCall(NamedTuple):
    module: Any
    function: Callable[..., Any]
    names: list[str]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def arguments(self) -> dict[str, Any]:
        return by_name(self.names, self.args, self.kwargs)

    def replacing(self, new: dict[str, Any]) -> "ForwardCall":
        args, kwargs = replace_arguments(self.names, self.args, self.kwargs, new)
        return self._replace(args=args, kwargs=kwargs)

    def adding(self, **keywords: Any) -> "ForwardCall":
        return self._replace(kwargs=self.kwargs | keywords)

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def as_requested(self, output: Any) -> Any:
        """`output` in the form that the caller asked for: a tuple if `return_dict` is off."""
        wish = self.arguments.get("return_dict")
        return output if (self.module.config.return_dict if wish is None else wish) else output.to_tuple()
