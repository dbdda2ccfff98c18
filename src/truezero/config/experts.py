"""The `expert_parallel` block, with DeepSpeed's AutoEP keys."""

from typing import Self

from pydantic import model_validator

from truezero.config.keys import Block, Positive, no_effect, refused, switched_on, works

_OWN_ROUTER = "The model's own router does the maths. Remove the key, and change the model's config instead."


class ExpertParallel(Block):
    enabled: bool = works(False, "With `autoep_size` above 1, tokens travel to the experts.")
    autoep_size: Positive = works(1, "Each layer's experts are spread over this many consecutive ranks.")

    other_keys = (
        no_effect(
            "preset_model moe_layer_pattern expert_pattern router_pattern expert_w1 expert_w2 expert_w3 "
            "num_experts_attr top_k_attr has_shared_experts shared_experts_pattern shared_experts_gate_pattern",
            "Experts are found by transformers' experts interface, and keep their names.",
        ),
        no_effect(
            "use_grouped_mm disable_triton_grouped_mm combine_impl row_weighting_impl gate_up_impl",
            "The model's `experts_implementation` picks the kernels.",
        ),
        no_effect(
            "comm_backend comm_num_sm comm_qp_margin comm_max_tokens_per_rank async_split_plan overlap_weight_grad "
            "deferred_dw_flush_period deferred_dw_rows_per_expert skip_recompute_combine validate_folding_routing",
            "Tunes DeepSpeed's internals. Tokens travel by all-to-all.",
        ),
        refused("top_k score_func score_apply routed_scaling_factor num_expert_groups num_limited_groups", _OWN_ROUTER),
        refused("route_norm", _OWN_ROUTER, when=lambda value: value is not None),
        refused("route_scale", _OWN_ROUTER, when=lambda value: str(value) not in ("1", "1.0", "None")),
        refused("expert_activation", "The model's own experts do the maths. Change the model's config instead."),
        refused("load_balance_coeff", "Not supported. Use the model's auxiliary loss, `output_router_logits`."),
        refused(
            "expert_tensor_parallel_size",
            "One expert is not split for computing. Leave it at 1; stage 3 shards its weights.",
            when=lambda value: switched_on(value) and str(value) not in ("1", "1.0"),
        ),
    )

    @model_validator(mode="after")
    def _says_whether_it_is_on(self) -> Self:
        if self.autoep_size > 1 and not self.enabled:
            raise ValueError('autoep_size is set, but "enabled" is missing. Add it, as true or false')
        return self
