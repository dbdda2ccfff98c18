"""A call of a transformers module that is yet to be made, so that its arguments can be changed by name."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from truezero import torch_private
from truezero.sharding.chain import Link, Order
from truezero.transforms.base.model_parts import argument_names, by_name, replace_arguments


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


class CallLink(Link):
    """Hands each call of a module to `action`, uncompiled."""

    order = Order.TOKEN_LAYOUT

    def __init__(self, action: Callable[[ForwardCall], Any], module: nn.Module) -> None:
        self._action, self._names = action, argument_names(type(module).forward)

    @torch_private.never_compiled
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._action(ForwardCall(self.module, self.inner, self._names, args, kwargs))


def tokens_of(arguments: dict[str, Any]) -> Tensor | None:
    given = (arguments.get(name) for name in ("input_ids", "inputs_embeds"))
    return next((each for each in given if isinstance(each, Tensor)), None)


def map_output(output: Any, change: Callable[[Tensor], Tensor], keys: tuple[str, ...] | None = None) -> Any:
    """Change the tensors in a model's output, or only those under `keys`."""
    if not isinstance(output, dict):
        return torch_private.map_instances(Tensor, change, output)
    for key, value in list(output.items()):
        if isinstance(value, Tensor | tuple | list) and (keys is None or key in keys):
            output[key] = torch_private.map_instances(Tensor, change, value)
    return output
