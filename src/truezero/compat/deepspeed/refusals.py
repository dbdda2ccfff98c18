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

# For each name: the feature, and what to do.
REFUSED = {
    **dict.fromkeys(
        ("PipelineEngine", "PipelineModule", "DualPipeVEngine", "DualPipeVModule"), ("pipeline parallelism", _SHARD)
    ),
    **dict.fromkeys(("set_autotp_mode", "tp_model_init"), ("tensor parallelism", _SHARD)),
    **dict.fromkeys(
        ("default_inference_config", "DeepSpeedInferenceConfig", "init_inference", "InferenceEngine"),
        ("inference engine", _EVALUATE),
    ),
    **dict.fromkeys(
        ("DeepSpeedTransformerConfig", "DeepSpeedTransformerLayer"), ("fused transformer kernels", _COMPILE)
    ),
    "DeepSpeedHybridEngine": ("hybrid engine", "Call `generate` on the model in training"),
    "replace_transformer_layer": ("kernel injection", _COMPILE),
}
globals().update({name: _refused(name, *advice) for name, advice in REFUSED.items()})
