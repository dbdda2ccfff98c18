"""The one interface through which a feature reaches the engine."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from truezero.core.flat_param import ParamInfo
from truezero.core.observer import Observer

EngineCall = Literal["forward", "backward", "step"]


class Extension(Observer[ParamInfo]):
    """A feature's hooks into one engine. Each does nothing until a subclass overrides it.

    `initialize` adds the features with `ShardedModel.extend`, and their hooks run in that order. The model keeps them
    until it closes, which deleting the engine also does. So an extension must hold the engine, its `ShardedOptimizer`
    and its `ShardedModel` only through `weakref.proxy`, and must not use those in `close`.
    """

    # Set this to get the hooks of `Observer` too, which run for every parameter.
    observes_parameters: ClassVar[bool] = False

    # The engine's own calls. One rank may make them alone.

    def before_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """`engine(...)` is about to call the model with these arguments."""

    def before_backward(self, loss: Tensor, *, is_share: bool) -> None:
        """`is_share` says that the script has divided `loss` by the accumulation count."""

    def around_call(self, call: EngineCall) -> AbstractContextManager[None]:
        """Wraps the engine's `forward`, its `backward`, and each `step` that updates."""
        return contextlib.nullcontext()

    # The calls of the modules that were given to `sharding.hooks.follow`, recomputations included.

    def before_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Runs before a unit's all-gather."""

    def before_compute(self, module: nn.Module) -> None:
        """Runs after a unit's all-gather, if `follow` was asked for it."""

    def after_compute(self, module: nn.Module) -> None:
        """Runs before a unit is resharded, if `follow` was asked for it."""

    def after_module(self, module: nn.Module) -> None:
        """Runs after a unit is resharded, also if the call has raised."""

    def wrap_compiled(self, module: nn.Module, method: str, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        """What to run for this call of a method that any engine has compiled. The unit's weights are unsharded."""
        return call

    # A step. All ranks run these together, so they may communicate.

    def has_news(self) -> bool:
        """Sent with the step's first round. `ShardedModel.has_news` then says whether any rank's was true.

        So an extension that seldom has anything to tell the other ranks needs no round of its own in every step.
        """
        return False

    def around_update(self) -> AbstractContextManager[None]:
        """Wraps clipping and the update. The script's writes are committed, and the gradients are reduced."""
        return contextlib.nullcontext()

    def after_update(self) -> None:
        """The weights are updated and the gradients cleared, by `engine.step()` or by the optimizer's `step()`."""

    def after_step(self, learning_rate: float, samples: int) -> None:
        """`engine.step()` has updated at `learning_rate` and advanced the schedule. The run has seen `samples`."""

    def metrics(self) -> dict[str, float]:
        """Figures to add to a step that is being reported."""
        return {}

    def between_steps(self) -> None:
        """The step's transaction has ended, so the hook may save, or end the run."""

    # Engines share the device and autograd, so these reach the extensions of all open engines.

    def before_other_work(self, work: str, elements: int) -> None:
        """This rank is about to need memory outside a training step: for a save, say, or a new model."""

    def before_serving(self, work: str, elements: int) -> None:
        """This rank is about to compute what other ranks have sent it. They are waiting, so do not communicate."""

    def around_autograd(self, roots: Sequence[Any]) -> AbstractContextManager[None]:
        """Wraps each backward pass, whoever starts it. `roots` are tensors or gradient edges."""
        return contextlib.nullcontext()

    def around_generation(self, module: nn.Module) -> AbstractContextManager[None]:
        """Wraps the outermost call of `generate` on a module of any sharded model."""
        return contextlib.nullcontext()

    def release_memory(self) -> None:
        """The script is freeing the device for someone else."""

    def engine_started(self, module: nn.Module) -> None:
        """`initialize` has made an engine of `module`: this extension's own, or a later one."""

    # Checkpoints and the end.

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must keep, by the names of `RunRecord`'s fields. It must be equal on all ranks."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """All ranks call this, when a run resumes with its optimizer on as many ranks as it was saved with."""

    def before_destroy(self) -> None:
        """The script has called `engine.destroy()`. Unlike `close`, this may block, say to finish an upload."""

    def close(self) -> None:
        """Remove every hook and patch. This must not communicate, since the garbage collector may call it."""


@contextlib.contextmanager
def nested(blocks: Iterable[AbstractContextManager[None]]) -> Iterator[None]:
    """Enter the extensions' `around_` hooks, the first outermost."""
    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block)
        yield
