"""Finds out whether two ranks' decoders would compute a row alike. The script can change that at any step."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from truezero import torch_private
from truezero.core.runtime import info_of
from truezero.errors import UsageError
from truezero.sharding.chain import Link, own_method
from truezero.transforms.balance.inputs import MustStay
from truezero.transforms.balance.tensor_digests import TensorDigests
from truezero.transforms.base.module_state import ModuleState
from truezero.transforms.base.script_hooks import (
    has_gradient_hooks,
    has_inner_hooks,
    is_declared_tokenwise,
    script_hooks_off,
)
from truezero.transforms.base.snapshot import ATOMS

_PLAIN = ATOMS - {torch.device}
_BOOKKEEPING = frozenset({*vars(nn.Module()), "forward"}) - {"training", "_buffers"}
_COUNTED = ("_buffers", "_attn_implementation_internal", "_experts_implementation_internal")
# `save_pretrained` rewrites these entries of a config, on the one rank that saves.
_SET_BY_SAVING = ("architectures", "auto_map", "dtype")
# Enough for a policy with several adapters, and its reference.
_MOST_STATES = 8


class Checked(NamedTuple):
    digest: int
    trained: list[nn.Parameter]
    autocast: torch.dtype | None
    # For each parameter: whether it trains, or its version if the engine does not manage it.
    traits: list[int]
    # Of all parameters. They may differ between ranks.
    versions: list[int]

    @property
    def form(self) -> list[Any]:
        """What must be equal on ranks that exchange rows."""
        return [self.digest, self.autocast, self.traits]


class Conditions:
    """Digests all that a decoder's result depends on, beside its arguments and the weights that the ranks share.

    That is what `ModuleState` captures, which takes too long to do for a whole decoder in every pass.
    """

    def __init__(self, decoder: Any, device: torch.device) -> None:
        self._decoder, self._device = decoder, device
        self.tensors = TensorDigests(device)
        self._states: dict[int, ModuleState] = {}
        # From the last `digest`: the script's code and objects that the modules lead to, and an attribute with a graph.
        self._uses: dict[int, Any] = {}
        self._has_graph = False

    def check(self) -> Checked:
        """Raises `MustStay` if the rows need this very rank."""
        if has_inner_hooks(self._decoder):
            raise MustStay("a hook of the script's runs inside the decoder")
        if getattr(self._decoder.get_input_embeddings(), "scale_grad_by_freq", False):
            raise MustStay("the embedding's gradient depends on how often a token is in the batch")
        flats, trained, traits = set(), [], []
        with torch_private.subclasses_off():
            for param in self._decoder.parameters():
                if info := info_of(param):
                    flats.add(info.flat)
                elif param.requires_grad or not isinstance(param, nn.Parameter):
                    raise MustStay("the decoder has a weight that the engine does not manage")
                traits.append(param.requires_grad if info else torch_private.version_of(param))
                trained += [param] * param.requires_grad
        if any(map(has_gradient_hooks, trained)):
            raise MustStay("a weight has a gradient hook, which must see its own rank's gradient")
        if any(flat.writes.find() for flat in flats):
            raise MustStay("the script has written to a weight since the last update")
        digest = self.digest()
        if self._has_graph:
            raise MustStay("a module holds a tensor that needs a gradient")
        if digest not in self._states and torch.is_grad_enabled():
            self._states = dict(list(self._states.items())[1 - _MOST_STATES :])
            self._states[digest] = ModuleState(self._decoder, self._device)
        kind = self._device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return Checked(digest, trained, autocast, traits, self._versions())

    def digest(self) -> int:
        """Private names do not count, apart from peft's and from tensors: transformers marks modules by rank."""
        self._uses, self._has_graph, found = {}, False, list[Any]()
        for module in self._decoder.modules():
            method = own_method(module)
            found.append(self._described(getattr(method, "__func__", method)))
            self._uses[id(type(module))] = type(module)
            hooks = [hook for table in torch_private.hooks_of(module) if table for hook in table.values()]
            if hooks and module is not self._decoder:
                found.append(self._described(list(filter(is_declared_tokenwise, hooks))))
            found.append(self._attributes(vars(module)))
        hooks = [hook for table in torch_private.global_module_hooks() for hook in table.values()]
        found.append(self._described(list(filter(is_declared_tokenwise, hooks))))
        script = ModuleState(nn.Module(), self._device, list(self._uses.values()))
        tensors = [value for value, _, _ in script.reached if type(value) is Tensor]
        self._uses = {}
        return xxhash.xxh3_64_intdigest(repr([found, self._described(tensors)]).encode() + script.plain_values())

    @contextlib.contextmanager
    def as_at(self, checked: Checked) -> Iterator[None]:
        """Inside, the decoder is as it was at that `check`, apart from which parameters train."""
        if self._versions() != checked.versions:
            raise UsageError(
                "The decoder's weights have been modified by an inplace operation since the forward pass. Run "
                "backward before the step or edit that changes them."
            )
        if (has_changed := self.digest() != checked.digest) and checked.digest not in self._states:
            raise UsageError(
                "balance_tokens must repeat a forward pass, since not all ranks run its backward pass together, but "
                "the model's adapters or modes have changed too often since. Turn balance_tokens off."
            )
        replayed = self._states[checked.digest].replayed() if has_changed else contextlib.nullcontext()
        with replayed, script_hooks_off(self._decoder, declared_too=False):
            yield

    def has_thawed(self, checked: Checked) -> bool:
        """Whether a parameter trains that did not at that `check`."""
        trained = set(map(id, checked.trained))
        with torch_private.subclasses_off():
            return any(param.requires_grad and id(param) not in trained for param in self._decoder.parameters())

    def _versions(self) -> list[int]:
        return list(map(torch_private.version_of, self._decoder.parameters()))

    def _attributes(self, entries: dict[str, Any]) -> list[Any]:
        return [
            (name, value if type(value) in _PLAIN else self._described(value))
            for name, value in entries.items()
            if name not in _BOOKKEEPING
            and (name[0] != "_" or "adapter" in name or name in _COUNTED or isinstance(value, Tensor))
            and not isinstance(value, Link)
        ]

    def _described(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, dict):
            return [self._described(each) for each in value.items()]
        if isinstance(value, list | tuple | set):
            described: Iterable[Any] = map(self._described, value)
            return sorted(map(repr, described)) if isinstance(value, set) else list(described)
        if isinstance(value, Tensor):
            if info_of(value):
                return None
            self._has_graph |= value.requires_grad
            return value.shape, self.tensors.of(value)
        is_new, self._uses[id(value)] = id(value) not in self._uses, value
        if is_new and hasattr(value, "model_type"):  # A config.
            return self._attributes({name: each for name, each in vars(value).items() if name not in _SET_BY_SAVING})
        return getattr(value, "__qualname__", type(value).__qualname__)
