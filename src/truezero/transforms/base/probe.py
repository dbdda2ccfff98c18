"""Chooses by experiment which modules to transform, so that no family needs code of its own. `proof` checks the choice.

The decoder runs once on a few tokens, and the calls of its modules are recorded. A call is then repeated with NaN in
one token. If the NaN reaches another token, the module mixes tokens. That needs no tolerance, and it also finds a
layer whose weights start at zero. A further call on a suffix of the sequence finds one that counts positions.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from truezero import torch_private
from truezero.core.runtime import runtime
from truezero.errors import RankError
from truezero.transforms.base.dry_run import dry_run, set_eval
from truezero.transforms.base.model_parts import ModelParts
from truezero.transforms.base.recomputation import weights_of

# Lengths to choose from. One that is no size of the model tells which dimensions run over the tokens.
_LENGTHS = (11, 13, 17, 19, 23)
_POISONED = 5
# The suffix leaves this many tokens out.
SKIPPED = 3
# Relative. Well above the rounding of 16-bit numbers and of TF32, and below the effect of a wrong position.
_TOLERANCE_16_BIT, _TOLERANCE = 0.05, 0.005


class ProbedCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any

    @property
    def hidden(self) -> Any:
        return self.args[0] if self.args else self.kwargs.get("hidden_states")

    def with_hidden(self, hidden: Tensor) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.args:
            return (hidden, *self.args[1:]), dict(self.kwargs)
        return (), self.kwargs | {"hidden_states": hidden}


def first_of(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def with_first(output: Any, first: Tensor) -> Any:
    return type(output)((first, *output[1:])) if isinstance(output, tuple | list) else first


def probe_length(parts: ModelParts) -> int:
    taken = {size for param in parts.decoder.parameters() for size in param.shape}
    taken |= {value for value in vars(parts.config).values() if isinstance(value, int)}
    return next((length for length in _LENGTHS if length not in taken), _LENGTHS[-1])


@contextlib.contextmanager
def trial_runs(model: nn.Module, autocast: torch.dtype | None) -> Iterator[None]:
    """Forward passes that leave no trace: in eval mode, eager, without gradients or random draws."""
    kind = runtime.world.device.type
    with dry_run(model), torch.no_grad(), torch.autocast(kind, autocast, enabled=autocast is not None):
        set_eval(model.modules())
        yield


@contextlib.contextmanager
def recording(modules: Iterable[nn.Module], *, before_hooks: bool = False) -> Iterator[dict[nn.Module, ProbedCall]]:
    """Gives each module's first call. Its tensors are copies, since some modules write to their inputs."""
    begun: dict[nn.Module, Any] = {}
    calls: dict[nn.Module, ProbedCall] = {}

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        begun.setdefault(module, (tuple(map(_copied, args)), {name: _copied(each) for name, each in kwargs.items()}))

    def after(module: nn.Module, args: Any, output: Any) -> None:
        calls.setdefault(
            module, ProbedCall(begun[module][0], begun[module][1], with_first(output, _copied(first_of(output))))
        )

    with contextlib.ExitStack() as hooks:
        for module in dict.fromkeys(modules):
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True, prepend=before_hooks))
            hooks.enter_context(module.register_forward_hook(after))
        yield calls


def _copied(value: Any) -> Any:
    return value.clone() if type(value) is Tensor else value


def run_decoder(parts: ModelParts, rows: int, length: int, **keywords: Any) -> None:
    """The first token is padding, so that the model builds its masks."""
    positions = torch.arange(rows * length, device=runtime.world.device).view(rows, length)
    tokens = (positions * 7 + 3) % min(parts.config.vocab_size, 1000)
    parts.decoder(input_ids=tokens, attention_mask=(positions > 0).long(), use_cache=False, **keywords)


def poisoned(hidden: Tensor, dim: int) -> Tensor:
    copy = hidden.clone()
    copy.select(dim, _POISONED).fill_(torch.nan)
    return copy


def has_spread(values: Tensor, dim: int) -> bool:
    before, _, after = values.tensor_split([_POISONED, _POISONED + 1], dim)
    return bool(torch.cat([before, after], dim).isnan().any())


def is_close(got: Tensor, want: Tensor, dim: int, source: nn.Module) -> bool:
    """For each token. Where `source` has experts, rounding may send one or two tokens to others."""
    if got.shape != want.shape:
        return False
    is_narrow = want.dtype.itemsize == 2 or torch.is_autocast_enabled(want.device.type)
    tolerance = _TOLERANCE_16_BIT if is_narrow else _TOLERANCE
    got, want = (each.float().movedim(dim, 0).flatten(1) for each in (got, want))
    return not bool(((got - want).norm(dim=1) > tolerance * want.norm(dim=1)).sum() > 2 * has_experts(source))


def has_experts(module: nn.Module) -> bool:
    parts = ((name.rpartition(".")[2], type(inner).__name__) for name, inner in module.named_modules())
    return any(name in ("experts", "router") or kind.endswith("Experts") for name, kind in parts)


def has_known_mixer(module: nn.Module) -> bool:
    """These may mix tokens only beyond the probe's length, or only in training."""
    return any(
        isinstance(each, nn.Conv1d | nn.RNNBase | nn.BatchNorm1d | nn.SyncBatchNorm) for each in module.modules()
    )


@contextlib.contextmanager
def as_in_training(module: nn.Module) -> Iterator[set[nn.Module]]:
    """Afterwards the set has the modules that have changed a buffer or kept a tensor, which is then undone.

    Such a side effect, like a count of tokens or an auxiliary loss, would see only one slice or tile.
    """
    before = {inner: dict(vars(inner)) for inner in module.modules()}
    buffers = [(inner, *named) for inner in before for named in inner.named_buffers(recurse=False)]
    copies = [buffer.clone() for _, _, buffer in buffers]
    changed: set[nn.Module] = set()
    try:
        for inner in before:
            inner.training = True
        yield changed
    finally:
        for inner, attributes in before.items():
            if any(isinstance(each, Tensor) and each is not attributes.get(name) for name, each in vars(inner).items()):
                changed.add(inner)
            vars(inner).clear()
            vars(inner).update(attributes)
        for (inner, name, buffer), copy in zip(buffers, copies, strict=True):
            if getattr(inner, name) is not buffer or not torch.equal(buffer, copy):
                changed.add(inner)
                setattr(inner, name, buffer.copy_(copy))


class PositionCounter(TorchFunctionMode):
    """Notices `torch.arange(length)`. Its effect may begin far beyond the probe's length, as in Llama 4 at 8,192.

    Experts number their tokens only to sort them.
    """

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length, self._has_counted = length, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._has_counted |= func is torch.arange and len(result) == self._length
        return result

    def take(self) -> bool:
        """Whether that has happened since the last call."""
        has_counted, self._has_counted = self._has_counted, False
        return has_counted


def is_tokenwise(module: nn.Module, call: ProbedCall, length: int) -> bool:
    """Whether it maps each token's inputs to that token's result, in `[batch, tokens, ...]` or `[tokens, ...]`."""
    tensors = [*call.args, call.output]
    if call.kwargs or not call.args or has_known_mixer(module) or not all(type(each) is Tensor for each in tensors):
        return False
    dim = call.output.ndim - 2
    if dim not in (0, 1) or any(each.shape[: dim + 1] != (1, length)[1 - dim :] for each in tensors):
        return False
    hidden = poisoned(call.hidden, dim) if call.hidden.is_floating_point() else call.hidden
    version = torch_private.version_of(hidden)
    try:
        with weights_of(module), PositionCounter(length) as counter:
            with as_in_training(module) as changed:
                result = module.forward(hidden, *call.args[1:])
            if changed or has_spread(result, dim):
                return False
            suffix = module.forward(*(each.narrow(dim, SKIPPED, length - SKIPPED).clone() for each in call.args))
    except RankError:
        raise
    except Exception:  # It checks for NaN, or has something of its own for each token.
        return False
    if torch_private.version_of(hidden) != version or (counter.take() and not has_experts(module)):
        return False
    return is_close(suffix, call.output.narrow(dim, SKIPPED, length - SKIPPED), dim, module)
