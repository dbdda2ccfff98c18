"""Gives a loop under accelerate the optimizer, the clipping and the order of DDP.

For DeepSpeed, accelerate takes the update inside `accelerator.backward`, and the script's `clip_grad_norm_` and
`optimizer.step()` do nothing. Here the update waits for `optimizer.step()`, so that clipping and edits take effect.
Nothing changes for an accelerator that drives the real DeepSpeed.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from truezero.compat import alias
from truezero.semantics.patching import patched

_KEY = "gradient_clipping"
# The 1.0 that accelerate would write for "auto". Its identity tells it from a 1.0 that the user has set.
_FILLED_IN = float("1")
# Attribute names: the `AccelerateLoop` on accelerate's wrappers, and the Trainer on its accelerator.
_LOOP, TRAINER = "_truezero_loop", "_truezero_trainer"


def adapt_accelerate(module: Any) -> None:
    """Patch `accelerate.accelerator`, which is `module`, to send its training calls to an `AccelerateLoop`."""
    prepare, plain_no_sync = module.Accelerator._prepare_deepspeed, module.Accelerator.no_sync

    @functools.wraps(prepare)
    def prepare_deepspeed(accelerator: Any, *objects: Any) -> Any:
        if not alias.is_in_use():
            return prepare(accelerator, *objects)
        config = accelerator.deepspeed_plugin.deepspeed_config
        with contextlib.ExitStack() as stack:
            # truezero offloads any optimizer, so none needs to become DeepSpeedCPUAdam.
            stack.enter_context(patched(module, "map_pytorch_optim_to_deepspeed", lambda optimizer: optimizer))
            if config.get(_KEY) == "auto" or config.get(_KEY) is _FILLED_IN:
                del config[_KEY]
                stack.callback(config.__setitem__, _KEY, _FILLED_IN)
            prepared = prepare(accelerator, *objects)
        for optimizer in (each for each in prepared if isinstance(each, module.DeepSpeedOptimizerWrapper)):
            for engine in (each for each in prepared if isinstance(each, module.torch.nn.Module)):
                if _LOOP not in vars(optimizer) and getattr(engine, "optimizer", None) is optimizer.optimizer:
                    setattr(optimizer, _LOOP, _start_loop(accelerator, engine))
        return prepared

    @functools.wraps(plain_no_sync)
    @contextlib.contextmanager
    def no_sync(accelerator: Any, model: Any) -> Iterator[None]:
        # accelerate's own does nothing at stages 2 and 3, or on one rank.
        loop = getattr(getattr(accelerator, "deepspeed_engine_wrapped", None), _LOOP, None)
        with plain_no_sync(accelerator, model), loop.no_sync() if loop else contextlib.nullcontext():
            yield

    module.Accelerator._prepare_deepspeed, module.Accelerator.no_sync = prepare_deepspeed, no_sync
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        _redirect(module.Accelerator, name, lambda accelerator: getattr(accelerator, "deepspeed_engine_wrapped", None))
    # `module` has these names only if DeepSpeed could be found when it was imported.
    wrappers = importlib.import_module("accelerate.utils.deepspeed")
    _redirect(wrappers.DeepSpeedEngineWrapper, "backward")
    _redirect(wrappers.DeepSpeedOptimizerWrapper, "step")
    _redirect(wrappers.DeepSpeedOptimizerWrapper, "zero_grad")


def _start_loop(accelerator: Any, engine: Any) -> Any:
    from truezero.compat.hf.accelerate_loop import AccelerateLoop  # It needs the engine, which is slow to import.

    loop, wrapper = AccelerateLoop(engine), accelerator.deepspeed_engine_wrapped
    if wrapper.engine is not engine:  # `accelerator.backward` stays with the accelerator's first engine.
        return loop
    setattr(wrapper, _LOOP, loop)
    if trainer := vars(accelerator).pop(TRAINER, None):
        loop.follow_trainer(trainer.args, waits=_may_use_gradients(trainer))
    return loop


def _may_use_gradients(trainer: Any) -> bool:
    """Whether code of the script's runs between Trainer's backward pass and its step."""
    hooks = [getattr(each, "on_pre_optimizer_step", None) for each in trainer.callback_handler.callbacks]
    homes = (getattr(hook, "__module__", None) or "" for hook in (trainer.training_step, *hooks) if hook)
    return not all(home.startswith(("transformers.", "trl.")) for home in homes)


def _redirect(owner: type, name: str, wrapper_of: Callable[[Any], Any] = lambda wrapper: wrapper) -> None:
    """Calls of this method go to the `AccelerateLoop`'s method of the same name, if there is a loop."""
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        loop = getattr(wrapper_of(self), "__dict__", {}).get(_LOOP)
        return getattr(loop, name)(*args, **kwargs) if loop else plain(self, *args, **kwargs)

    setattr(owner, name, method)
