"""DeepSpeed's top-level names for features that truezero lacks.

They are classes, so that `isinstance(model, deepspeed.PipelineEngine)` is simply false. Only a call fails.
"""

from typing import Any, NoReturn

from truezero.errors import UsageError


def _refused(name: str, feature: str, instead: str) -> type:
    def refuse(cls: type, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            f"deepspeed.{name} is not available: truezero has no {feature}. "
            f"{instead}, or run this script on DeepSpeed itself."
        )

    return type(name, (), {"__new__": refuse})


_SHARD = "Split the model over the ranks with ZeRO stage 3"
_EVALUATE = "Call `initialize` with no optimizer to evaluate or generate on sharded weights"
_COMPILE = "Use plain modules and `engine.compile()`"

PipelineEngine = _refused("PipelineEngine", "pipeline parallelism", _SHARD)
PipelineModule = _refused("PipelineModule", "pipeline parallelism", _SHARD)
DualPipeVEngine = _refused("DualPipeVEngine", "pipeline parallelism", _SHARD)
DualPipeVModule = _refused("DualPipeVModule", "pipeline parallelism", _SHARD)
set_autotp_mode = _refused("set_autotp_mode", "tensor parallelism", _SHARD)
default_inference_config = _refused("default_inference_config", "inference engine", _EVALUATE)
DeepSpeedInferenceConfig = _refused("DeepSpeedInferenceConfig", "inference engine", _EVALUATE)
tp_model_init = _refused("tp_model_init", "tensor parallelism", _SHARD)
init_inference = _refused("init_inference", "inference engine", _EVALUATE)
InferenceEngine = _refused("InferenceEngine", "inference engine", _EVALUATE)
DeepSpeedHybridEngine = _refused("DeepSpeedHybridEngine", "hybrid engine", "Call `generate` on the model in training")
DeepSpeedTransformerConfig = _refused("DeepSpeedTransformerConfig", "fused transformer kernels", _COMPILE)
DeepSpeedTransformerLayer = _refused("DeepSpeedTransformerLayer", "fused transformer kernels", _COMPILE)
replace_transformer_layer = _refused("replace_transformer_layer", "kernel injection", _COMPILE)
