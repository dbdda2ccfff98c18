"""Adapts accelerate, transformers, trl, diffusers and Lightning as soon as the modules in question are imported.

Trainer prepares its loader and counts its steps before it calls `initialize`, and on CPU before it imports DeepSpeed.
"""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from truezero.errors import UsageError

# For each watched module: the functions in `truezero.compat` that are called with it.
_ADAPTERS = {
    "accelerate.utils.dataclasses": ("hf.accelerate_plugin.keep_steps_per_print",),
    "accelerate.accelerator": (
        "hf.accelerate_loaders.adapt_accelerate",
        "hf.accelerate_steps.adapt_accelerate",
        "hf.accelerate_saving.copy_experts_one_by_one",
        "hf.accelerate_saving.delete_only_after_commit",
    ),
    "transformers.modeling_utils": ("hf.quantized_loading.shard_while_loading", "hf.loading.load_without_gathering"),
    "transformers.quantizers.quantizer_torchao": ("hf.quantized_loading.save_plain_tensors",),
    "torchao.prototype.safetensors.safetensors_support": ("hf.quantized_loading.save_plain_tensors",),
    "transformers.trainer_utils": ("hf.trainer_saving.resume_from_whole_checkpoints",),  # Before `trainer`, its user.
    "transformers.trainer": (
        "hf.trainer_saving.delete_only_after_commit",
        "hf.accelerate_loaders.adapt_trainer",
        "hf.trainer_optimizer.adapt_trainer",
        "hf.trainer_resume.adapt_trainer",
    ),
    "diffusers.training_utils": ("hf.diffusers.supply_deepspeed",),
    "lightning.pytorch.strategies.deepspeed": ("lightning.adapt_strategy",),
    "lightning.pytorch.plugins.precision.deepspeed": ("lightning.adapt_precision",),
    "pytorch_lightning.strategies.deepspeed": ("lightning.adapt_strategy",),
    "pytorch_lightning.plugins.precision.deepspeed": ("lightning.adapt_precision",),
    "trl.trainer.grpo_config": ("hf.accelerate_loaders.adapt_generation_config",),
    "trl.trainer.rloo_config": ("hf.accelerate_loaders.adapt_generation_config",),
}


def watch_for_accelerate() -> None:
    sys.meta_path.insert(0, _Watcher())
    for name in _ADAPTERS:
        if (module := sys.modules.get(name)) is not None:
            _adapt(module)


def _adapt(module: ModuleType) -> None:
    for adapter in _ADAPTERS[module.__name__]:
        file, function = adapter.rsplit(".", 1)
        adapt = getattr(importlib.import_module(f"truezero.compat.{file}"), function)
        try:
            adapt(module)
        except AttributeError as error:
            library = module.__name__.partition(".")[0]
            raise UsageError(
                f"truezero does not work with this release of {library} ({error}). Upgrade both. "
                "truezero needs transformers 5.6 or later."
            ) from error


class _Watcher:
    _is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _ADAPTERS or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            execute(module)
            _adapt(module)

        spec.loader.exec_module = execute_and_adapt
        return spec
