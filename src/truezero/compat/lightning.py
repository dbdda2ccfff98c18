"""Gives Lightning's `DeepSpeedStrategy` the accumulation and the clipping of DDP.

The stock strategy leaves both to the engine, which knows nothing of an epoch's end or of `configure_gradient_clipping`,
and divides the loss by `accumulate_grad_batches` a second time. Here Lightning decides when to update. Nothing changes
under the real DeepSpeed.
"""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

from truezero.compat import alias
from truezero.errors import ConfigError
from truezero.semantics.patching import patched

_KEY = "gradient_clipping"


def adapt_strategy(module: Any) -> None:
    """Patch `strategies.deepspeed`, of `lightning.pytorch` or of `pytorch_lightning`."""
    strategy = module.DeepSpeedStrategy
    strategy.handles_gradient_accumulation = property(lambda _: not alias.is_in_use())

    def format_config(plain: Callable[[Any], None], self: Any) -> None:
        if self.lightning_module is not None:
            trainer = self.lightning_module.trainer
            has_hook = module.is_overridden("configure_gradient_clipping", self.lightning_module)
            _choose_limit(self.config, None if has_hook else trainer.gradient_clip_val, trainer.gradient_clip_algorithm)
        plain(self)

    def init_deepspeed(plain: Callable[[Any], None], self: Any) -> None:
        with patched(self.lightning_module.trainer, "gradient_clip_algorithm", None), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Since DeepSpeed handles gradient clipping")
            plain(self)

    _wrap(strategy, "_format_batch_size_and_grad_accum_config", format_config)
    _wrap(strategy, "init_deepspeed", init_deepspeed)
    _wrap(strategy, "remove_checkpoint", _remove_checkpoint)


def adapt_precision(module: Any) -> None:
    """Patch `plugins.precision.deepspeed`, whose class makes the engine's calls."""
    _wrap(module.DeepSpeedPrecision, "backward", _backward)
    _wrap(module.DeepSpeedPrecision, "optimizer_step", _optimizer_step)
    _wrap(module.DeepSpeedPrecision, "clip_gradients", _clip_gradients)


def _choose_limit(config: dict[str, Any], limit: float | None, algorithm: str | None) -> None:
    """Put Lightning's norm limit into the config, where it is fastest. `_clip_gradients` does other clipping."""
    if config.get(_KEY, "auto") == "auto":
        config[_KEY] = (algorithm != "value" and limit) or 0.0
    elif limit == 0 and config[_KEY]:
        raise ConfigError(
            f"gradient_clip_val=0 turns clipping off, but the config's gradient_clipping is {config[_KEY]}. Remove one."
        )


def _remove_checkpoint(plain: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Keep `save_top_k` from removing a checkpoint while its successor is written in the background."""
    writer = sys.modules.get("truezero.checkpoint.writer")
    if writer is None or writer.wait_for_commit():  # A failure is raised by the next save, on all ranks.
        plain(*args, **kwargs)


def _backward(plain: Callable[..., None], plugin: Any, tensor: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    if model.automatic_optimization:
        model.trainer.model.set_gradient_accumulation_boundary(not model.trainer.fit_loop._should_accumulate())
        kwargs["scale_wrt_gas"] = False
    plain(plugin, tensor, model, *args, **kwargs)


def _optimizer_step(plain: Callable[..., Any], plugin: Any, optimizer: Any, model: Any, **kwargs: Any) -> Any:
    model.trainer.model.set_gradient_accumulation_boundary(True)
    return plain(plugin, optimizer, model, **kwargs)


def _clip_gradients(
    plain: Any, plugin: Any, optimizer: Any, clip_val: float = 0.0, gradient_clip_algorithm: str = "norm"
) -> None:
    from truezero.optim.clipping import clip_by_norm  # It needs the engine, which is slow to import.

    model = getattr(optimizer, "_optimizer", optimizer).model
    if clip_val > 0 and gradient_clip_algorithm == "value":
        plugin.clip_grad_by_value(optimizer, clip_val)
    elif clip_val > 0 and clip_val != model.settings.gradient_clipping:
        clip_by_norm(model, plugin.main_params(optimizer), clip_val, 2, "Lightning")


def _wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    """While truezero stands for DeepSpeed, `around` is called in the method's place, with the method first."""
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def method(*args: Any, **kwargs: Any) -> Any:
        return around(plain, *args, **kwargs) if alias.is_in_use() else plain(*args, **kwargs)

    setattr(owner, name, method)
