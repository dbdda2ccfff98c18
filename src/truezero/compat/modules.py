"""DeepSpeed's module paths, as a table and an import finder that serves it.

The modules made here only re-export, so every class and enum exists once, whichever path it was imported by.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

from truezero.compat.deepspeed.refusals import REFUSED

ALL = ("*",)
Exports = dict[str, tuple[str, ...]]  # where names come from, and which

_UTILITIES, _CONFIG, _ALIAS = (
    "truezero.compat.deepspeed.utilities",
    "truezero.compat.deepspeed.config",
    "truezero.compat.alias",
)
_SHARDED_OPTIMIZER = "truezero.compat.deepspeed.sharded_optimizer"
_TILING: Exports = {"truezero.compat.tiling": ("TiledLinear", "TiledLinearReturnBias")}
_ZERO: Exports = {
    "truezero.zero": ALL,
    "truezero.compat.deepspeed.attributes": ("ZeroParamStatus", "ZeroParamType"),
    _SHARDED_OPTIMIZER: ("DeepSpeedZeRoOffload",),
    _UTILITIES: ("unwrap_model_for_generation",),
    **_TILING,
}
_CHECKPOINT_ENGINE: Exports = {_UTILITIES: ("TorchCheckpointEngine",)}
_CHECKPOINTING: Exports = {"truezero.recompute": ALL}
_COMM: Exports = {
    "torch.distributed": (
        *("P2POp", "ProcessGroup", "ReduceOp", "all_gather", "all_gather_object", "all_reduce", "all_to_all"),
        *("all_to_all_single", "barrier", "batch_isend_irecv", "broadcast", "broadcast_object_list"),
        *("destroy_process_group", "gather", "get_backend", "irecv", "is_available", "isend", "monitored_barrier"),
        *("new_group", "recv", "reduce", "reduce_scatter", "scatter", "send"),
    ),
    "truezero.compat.deepspeed.comm": ALL,
}
_LOGGING: Exports = {_UTILITIES: ("logger", "log_dist", "log_dist_once", "set_log_level_from_string")}
_OFFLOAD_ENUMS: Exports = {"truezero.compat.deepspeed.offload_states": ALL}
_OPTIMIZERS = "truezero.compat.optimizers"

# What `import truezero as deepspeed` borrows from here.
BORROWED_PACKAGES = (
    "accelerator",
    "checkpoint",
    "comm",
    "constants",
    "git_version_info",
    "launcher",
    "ops",
    "runtime",
    "sequence",
)
BORROWED_NAMES: Exports = {
    "truezero.compat.deepspeed.accelerator": ("get_accelerator",),
    _UTILITIES: (
        *("DeepSpeedDataLoader", "DeepSpeedOptimizer", "DeepSpeedOptimizerCallable", "DeepSpeedSchedulerCallable"),
        *("OnDevice", "TORCH_DISTRIBUTED_DEFAULT_PORT", "add_config_arguments", "log_dist", "logger"),
    ),
    _CONFIG: ("DeepSpeedConfig", "DeepSpeedConfigError"),
    _ALIAS: ("__git_branch__", "__git_hash__", "git_branch", "git_hash"),
    "truezero.compat.deepspeed.refusals": tuple(REFUSED),
}

MODULES: dict[str, Exports] = {
    "": {
        "truezero": ("DeepSpeedEngine", "init_distributed", "initialize"),
        **BORROWED_NAMES,
        _ALIAS: (
            *BORROWED_NAMES[_ALIAS],
            *("__version__", "__version_major__", "__version_minor__", "__version_patch__", "version"),
        ),
    },
    "accelerator": {"truezero.compat.deepspeed.accelerator": ("get_accelerator",)},
    "checkpoint": {},
    "checkpoint.utils": {"truezero.compat.deepspeed.utilities": ("clone_tensors_for_torch_save",)},
    "checkpointing": _CHECKPOINTING,
    "comm": _COMM,
    "comm.comm": _COMM,
    "constants": {_UTILITIES: ("TORCH_DISTRIBUTED_DEFAULT_PORT",)},
    "git_version_info": {_ALIAS: ("git_branch", "git_hash", "version")},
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
    "runtime.base_optimizer": {_UTILITIES: ("DeepSpeedOptimizer",), _SHARDED_OPTIMIZER: ("ZeROOptimizer",)},
    "runtime.checkpoint_engine": _CHECKPOINT_ENGINE,
    "runtime.checkpoint_engine.torch_checkpoint_engine": _CHECKPOINT_ENGINE,
    "runtime.config": {_CONFIG: ("DeepSpeedConfig", "DeepSpeedConfigError")},
    "runtime.dataloader": {"truezero.utils": ("RepeatingLoader",), _UTILITIES: ("DeepSpeedDataLoader",)},
    "runtime.engine": {
        "truezero": ("DeepSpeedEngine",),
        _UTILITIES: ("DeepSpeedOptimizerCallable", "DeepSpeedSchedulerCallable"),
    },
    "runtime.lr_schedules": {"truezero.optim.schedules": ALL, "truezero.compat.deepspeed.schedule_arguments": ALL},
    "runtime.sequence_parallel": {},
    "runtime.sequence_parallel.parallel_state_sp": {"truezero.compat.deepspeed.sequence_groups": ALL},
    "runtime.sequence_parallel.ulysses_sp": {
        "truezero.compat.deepspeed.ulysses": ALL,
        "truezero.compat.deepspeed.tiled_compute": ALL,
    },
    "runtime.utils": {
        _UTILITIES: ("empty_cache", "move_to_device", "see_memory_usage", "set_random_seed"),
        "truezero.compat.clipping": ("clip_grad_norm_",),
        "truezero.compat.tiling": ("partition_uniform",),
    },
    "runtime.zero": _ZERO,
    "runtime.zero.config": {_CONFIG: ("DeepSpeedZeroConfig", "ZeroStageEnum")},
    "runtime.zero.offload_config": {
        **_OFFLOAD_ENUMS,
        _CONFIG: ("DeepSpeedZeroOffloadOptimizerConfig", "DeepSpeedZeroOffloadParamConfig"),
    },
    "runtime.zero.offload_states": {"truezero.compat.deepspeed.offload_states": ("get_state_devices",)},
    "runtime.zero.parameter_offload": {_SHARDED_OPTIMIZER: ("DeepSpeedZeRoOffload",)},
    "runtime.zero.partition_parameters": {
        "truezero.zero": ALL,
        "truezero.compat.deepspeed.accelerator": ("get_accelerator",),
        "truezero.compat.deepspeed.attributes": ("ZeroParamStatus", "ZeroParamType", "is_zero_param"),
        "truezero.compat.deepspeed.utilities": ("zero_wrapper_for_fp_tensor_constructor",),
    },
    "runtime.zero.stage3": {
        _SHARDED_OPTIMIZER: ("DeepSpeedZeroOptimizer_Stage3",),
        _UTILITIES: ("unwrap_model_for_generation",),
        "truezero.compat.deepspeed.estimators": tuple(
            f"estimate_zero3_model_states_mem_needs_all_{x}" for x in ("cold", "live")
        ),
    },
    "runtime.zero.stage_1_and_2": {
        _SHARDED_OPTIMIZER: ("DeepSpeedZeroOptimizer",),
        "truezero.compat.deepspeed.estimators": tuple(
            f"estimate_zero2_model_states_mem_needs_all_{x}" for x in ("cold", "live")
        ),
    },
    "runtime.zero.tiling": _TILING,
    "runtime.zero.utils": {"truezero.compat.deepspeed.attributes": ("is_zero_param",)},
    "sequence": {},
    "sequence.layer": {"truezero.compat.distributed_attention": ALL},
    "utils": {
        "truezero.utils": ALL,
        _UTILITIES: ("OnDevice", "instrument_w_nvtx", *_LOGGING[_UTILITIES]),
    },
    "utils.groups": {"truezero.compat.deepspeed.groups": ALL},
    "utils.logging": _LOGGING,
    "utils.zero_to_fp32": {"truezero.utils.zero_to_fp32": ALL},
    "utils.tensor_fragment": {"truezero.utils.fragments": ALL},
    "zero": _ZERO,
}

# What `python -m deepspeed.<path>` runs: the `main` of these modules.
_COMMANDS = {"utils.zero_to_fp32.__main__": "truezero.utils.zero_to_fp32"}

# Module paths, with all below them, that belong to a feature which truezero does not have.
LACKING = {
    "autotuning": "autotuner; `truezero plan` estimates the memory of a config",
    "compile": "DeepCompile; call `engine.compile()`",
    "compression": "model compression",
    **{
        f"{root}.{name}": "tensor parallelism, which needs it; `checkpoint()` itself restores the random state"
        for root in ("checkpointing", "runtime.activation_checkpointing.checkpointing")
        for name in ("CudaRNGStatesTracker", "get_cuda_rng_tracker", "model_parallel_cuda_manual_seed")
    },
    "checkpointing.CheckpointFunction": "reentrant checkpoint of its own; call `checkpointing.checkpoint`",
    "elasticity": "elastic batch sizes; checkpoints load on any number of ranks",
    "env_report": "ops to report on; run `truezero report`",
    "monitor": "monitor classes; set `tensorboard`, `csv_monitor` or `wandb` in the config",
    "runtime.data_pipeline": "curricula or token dropping",
    "runtime.fp16": "separate fp16 or 1-bit optimizers; set `fp16` in the config",
    "checkpoint.ds_to_universal": "need of universal checkpoints; every checkpoint loads on any number of ranks",
    "inference": "inference engine",
    "linear": "OptimizedLinear layer; peft's LoRA and QLoRA work",
    "module_inject": "kernel injection or tensor parallelism",
    "moe": "MoE layer, whose dropped tokens depend on the ranks; use transformers' experts and set `expert_parallel`",
    "ops.op_builder": "C++ or CUDA ops, and so nothing to build or load",
    "ops.transformer": "fused transformer kernels; call `engine.compile()`",
    "pipe": "pipeline parallelism",
    "profiling": "FLOPs profiler; torch.profiler traces carry the names of units",
    "runtime.hybrid_engine": "hybrid engine; `generate` works on a model in training",
    "runtime.pipe": "pipeline parallelism",
    "runtime.tensor_parallel": "tensor parallelism",
    **dict.fromkeys(
        ("sequence.fpdt_layer", "sequence.auto_sp", "sequence.cross_entropy"),
        "FPDT, AutoSP or sequence-parallel cross entropy; set `truezero.sequence_parallel` and `truezero.chunked_loss`",
    ),
    "utils.groups": "process groups for tensor parallelism, and hands out none for experts",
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
    importlib.import_module("truezero.compat.deepspeed.attributes").add_attributes()


def _exports(path: str) -> dict[str, Any]:
    add_attributes()
    exported: dict[str, Any] = {}
    for source_name, names in MODULES[path].items():
        source = importlib.import_module(source_name)
        exported |= {name: getattr(source, name) for name in (source.__all__ if names == ALL else names)}
    return exported


def look_up(path: str, name: str) -> Any:
    """A name of `deepspeed.<path>` that truezero's real package of that path does not have itself."""
    if f"{path}.{name}" in MODULES:
        return importlib.import_module(f"truezero.{path}.{name}")
    if any(name in names for names in MODULES.get(path, {}).values()):
        return _exports(path)[name]
    raise AttributeError(explain_absence(f"{path}.{name}"))


def populate(module: ModuleType, path: str) -> None:
    """Give `module` the names of `deepspeed.<path>`. Its submodules load when first touched."""
    exported = _exports(path)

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
        if below in _COMMANDS:
            return ModuleSpec(name, self, origin=name.removesuffix(".__main__"))  # type: ignore[arg-type]
        if aliased or _lacking_feature(below):
            # With no `name=`, Python lets this message through `from deepspeed.x import y` as well.
            raise ModuleNotFoundError(explain_absence(below))
        return None

    def get_code(self, name: str) -> CodeType:
        """For `python -m`."""
        return compile(f"from {_COMMANDS[name.partition('.')[2]]} import main; main()", name, "exec")

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        populate(module, module.__name__.partition(".")[2])


_FINDER = _Finder()


def add_finder() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.append(_FINDER)
