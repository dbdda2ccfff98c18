"""The base class of the transforms. Each can compute any of its modules the plain way."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator

from torch import Tensor, nn

from truezero import log, torch_private
from truezero.transforms.base.proof_batch import ProofBatch
from truezero.transforms.base.script_hooks import has_inner_hooks

_running_proofs: list[object] = []


@dataclasses.dataclass(eq=False)
class Switch:
    """Whether one module is transformed. Only the proof sets it. A plain flag, so that compiled blocks can read it."""

    is_on: bool = True
    # Autograd's node number at each change, and whether the switch was on until then.
    changes: list[tuple[int, bool]] = dataclasses.field(default_factory=list)

    def note_change(self, *, was_on: bool) -> None:
        self.changes.append((torch_private.next_node_number(), was_on))

    @property
    def is_on_for_this_call(self) -> bool:
        """A recomputation must repeat its forward pass, also if the switch has changed since."""
        return next((was_on for number, was_on in self.changes if torch_private.is_in_node_before(number)), self.is_on)


class Transform:
    """A change to how a model computes that must give the same numbers.

    It gets a `Switch` for each module that it changes, and reads it at each call. `Proof` turns all switches off for
    its plain pass, and leaves off those where the results differ.
    """

    # For messages: the config's key, and what follows for a module that is computed the plain way.
    setting: str
    cost: str
    # Whether it is proved again on a batch that is `growth` times as long.
    depends_on_length = True
    growth = 2
    # Whether the ranks that share a batch compute it together, so that none can prove it alone.
    is_shared = False
    # Parameters that must not train during a proof, because the transform reduces their gradients itself.
    frozen: Collection[nn.Parameter] = ()

    def __init__(self) -> None:
        self.switches: dict[nn.Module, Switch] = {}

    def applies(self, rows: int, length: int) -> bool:
        """Whether it changes a forward pass that begins now. Ranks that share the batch must give one answer."""
        return True

    def average(self, values: Tensor) -> Tensor:
        """The mean of a small tensor over the ranks that share the batch."""
        return values

    def for_proof(self, batch: ProofBatch) -> ProofBatch:
        """The part of a real batch that a proof has chosen, changed so that it puts this transform to work."""
        return batch

    def suspended(self) -> contextlib.AbstractContextManager[None]:
        """Inside, a shared transform is left out, and this rank needs no other for it."""
        return contextlib.nullcontext()

    def switch(self, module: nn.Module) -> Switch:
        return self.switches.setdefault(module, Switch())

    @contextlib.contextmanager
    def switching(self) -> Iterator[None]:
        """Change switches inside this, so that recomputations of earlier passes find them as they were."""
        before = {switch: switch.is_on for switch in self.switches.values()}
        try:
            yield
        finally:
            for switch, was_on in before.items():
                if switch.is_on != was_on:
                    switch.note_change(was_on=was_on)

    def allows(self, module: nn.Module) -> bool:
        """Whether this call of `module` may be transformed."""
        if not self.switch(module).is_on_for_this_call:
            return False
        if is_hooked := has_inner_hooks(module):
            self.note_hooks(module)
        return not is_hooked

    def note_hooks(self, module: nn.Module) -> None:
        log.warn_once(
            f"A hook of the script's runs inside {type(module).__name__}, so that gets whole tensors, and "
            f"{self.setting} {self.cost}. If the hook treats each token alone, register truezero.tokenwise(hook).",
            any_rank=True,
        )


def is_proving() -> bool:
    """Whether the caller runs inside a proof, which must leave no counts and no messages."""
    return bool(_running_proofs)


@contextlib.contextmanager
def proving() -> Iterator[None]:
    _running_proofs.append(None)
    try:
        yield
    finally:
        _running_proofs.pop()
