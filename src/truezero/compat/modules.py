"""DeepSpeed's module paths, as a table and an import finder that serves it.

The modules made here only re-export, so every class and enum exists once, whichever path it was imported by.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

ALL = ("*",)
Exports = dict[str, tuple[str, ...]]  # where names come from, and which

_ZERO: Exports = {"truezero.zero": ALL, "truezero.compat.attributes": ("ZeroParamStatus",)}
_CHECKPOINTING: Exports = {"truezero.recompute": ALL}
_COMM: Exports = {"truezero.compat.comm": ALL}
_LOGGING: Exports = {"truezero.compat.utilities": ("logger", "log_dist")}
_OFFLOAD_ENUMS: Exports = {"truezero.compat.offload_states": ALL}
_OPTIMIZERS = "truezero.compat.optimizers"

# What `import truezero as deepspeed` borrows from here.
BORROWED_PACKAGES = ("accelerator", "comm", "launcher", "ops", "runtime")
BORROWED_NAMES: Exports = {
    "truezero.compat.accelerator": ("get_accelerator",),
    "truezero.compat.utilities": ("DeepSpeedOptimizer", "OnDevice", "add_config_arguments", "log_dist", "logger"),
    "truezero.compat.refusals": (
        "DeepSpeedHybridEngine",
        "DeepSpeedTransformerConfig",
        "DeepSpeedTransformerLayer",
        "InferenceEngine",
        "PipelineEngine",
        "PipelineModule",
        "init_inference",
        "replace_transformer_layer",
        "tp_model_init",
    ),
}

MODULES: dict[str, Exports] = {
    "": {
        "truezero": ("DeepSpeedEngine", "init_distributed", "initialize"),
        "truezero.compat.alias": ("__version__", "__version_major__", "__version_minor__", "__version_patch__"),
        **BORROWED_NAMES,
    },
    "accelerator": {"truezero.compat.accelerator": ("get_accelerator",)},
    "checkpoint": {},
    "checkpoint.utils": {"truezero.compat.utilities": ("clone_tensors_for_torch_save",)},
    "checkpointing": _CHECKPOINTING,
    "comm": _COMM,
    "comm.comm": _COMM,
    "launcher": {},
    "launcher.runner": {"truezero.compat.runner": ALL},
    "offload_states": _OFFLOAD_ENUMS,  # Not DeepSpeed's path, but one that truezero has published.
    "ops": {},
    "ops.adagrad": {_OPTIMIZERS: ("DeepSpeedCPUAdagrad",)},
    "ops.adam": {_OPTIMIZERS: ("DeepSpeedCPUAdam", "FusedAdam")},
    "ops.adam.cpu_adam": {_OPTIMIZERS: ("DeepSpeedCPUAdam",)},
    "ops.adam.fused_adam": {_OPTIMIZERS: ("FusedAdam",)},
    "ops.lamb": {_OPTIMIZERS: ("FusedLamb",)},
    "ops.lion": {_OPTIMIZERS: ("DeepSpeedCPULion", "FusedLion")},
    "runtime": {},
    "runtime.activation_checkpointing": {},
    "runtime.activation_checkpointing.checkpointing": _CHECKPOINTING,
    "runtime.base_optimizer": {"truezero.compat.utilities": ("DeepSpeedOptimizer",)},
    "runtime.dataloader": {"truezero.utils": ("RepeatingLoader",)},
    "runtime.engine": {"truezero": ("DeepSpeedEngine",)},
    "runtime.lr_schedules": {"truezero.optim.schedules": ALL},
    "runtime.utils": {"truezero.compat.utilities": ("see_memory_usage",)},
    "runtime.zero": _ZERO,
    "runtime.zero.offload_config": _OFFLOAD_ENUMS,
    "runtime.zero.partition_parameters": {
        "truezero.zero": ALL,
        "truezero.compat.accelerator": ("get_accelerator",),
        "truezero.compat.attributes": ("ZeroParamStatus", "is_zero_param"),
        "truezero.compat.utilities": ("zero_wrapper_for_fp_tensor_constructor",),
    },
    "utils": {"truezero.utils": ALL, "truezero.compat.utilities": ("OnDevice", "logger", "log_dist")},
    "utils.logging": _LOGGING,
    "utils.zero_to_fp32": {"truezero.utils.zero_to_fp32": ALL},
    "zero": _ZERO,
}

# Module paths, with all below them, that belong to a feature which truezero does not have.
LACKING = {
    "autotuning": "autotuner; `truezero plan` estimates the memory of a config",
    "compile": "DeepCompile; call `engine.compile()`",
    "compression": "model compression",
    "inference": "inference engine",
    "linear": "OptimizedLinear layer; peft's LoRA and QLoRA work",
    "module_inject": "kernel injection or tensor parallelism",
    "moe": "expert parallelism; a mixture of experts built from plain modules trains as it is",
    "ops.op_builder": "C++ or CUDA ops, and so nothing to build or load",
    "ops.transformer": "fused transformer kernels; call `engine.compile()`",
    "pipe": "pipeline parallelism",
    "profiling": "FLOPs profiler; torch.profiler traces carry the names of units",
    "runtime.hybrid_engine": "hybrid engine; `generate` works on a model in training",
    "runtime.pipe": "pipeline parallelism",
    "runtime.sequence_parallel": "sequence parallelism",
    "runtime.tensor_parallel": "tensor parallelism",
    "sequence": "sequence parallelism",
    "utils.groups": "tensor, sequence or expert parallelism, and so no process groups for them",
}


def _lacking_feature(path: str) -> str | None:
    return next((feature for root, feature in LACKING.items() if f"{path}.".startswith(f"{root}.")), None)


def explain_absence(path: str) -> str:
    reason = "truezero does not provide it"
    if feature := _lacking_feature(path):
        reason = f"truezero has no {feature}"
    return f"deepspeed.{path} is not available: {reason}. A script that needs it must run on DeepSpeed itself."


def add_attributes() -> None:
    """Code that uses DeepSpeed's names also expects its `ds_*` attributes. This imports torch."""
    importlib.import_module("truezero.compat.attributes").add_attributes()


def populate(module: ModuleType, path: str) -> None:
    """Give `module` the names of `deepspeed.<path>`. Its submodules load when first touched."""
    add_attributes()
    exported: dict[str, Any] = {}
    for source_name, names in MODULES[path].items():
        source = importlib.import_module(source_name)
        exported |= {name: getattr(source, name) for name in (source.__all__ if names == ALL else names)}

    def submodule(name: str) -> ModuleType:
        child = f"{path}.{name}".lstrip(".")
        if child not in MODULES:
            raise AttributeError(explain_absence(child))
        return importlib.import_module(f"{module.__name__}.{name}")

    vars(module).update(exported, __all__=list(exported), __getattr__=submodule, __truezero__=True)


class _Finder:
    """Serves the table below `deepspeed` while that is the alias, and below `truezero`. Real files come first."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        root, _, below = name.partition(".")
        aliased = root == "deepspeed" and hasattr(sys.modules.get(root), "__truezero__")
        if not below or not (aliased or root == "truezero"):
            return None
        if below in MODULES:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if aliased or _lacking_feature(below):
            # With no `name=`, Python lets this message through `from deepspeed.x import y` as well.
            raise ModuleNotFoundError(explain_absence(below))
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        populate(module, module.__name__.partition(".")[2])


_FINDER = _Finder()


def add_finder() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.append(_FINDER)
