"""The attributes of DeepSpeed's engine and optimizers that truezero lacks, each with what to do."""

from collections.abc import Mapping


def _by_name(advice: Mapping[str, str]) -> dict[str, str]:
    return {name: text for names, text in advice.items() for name in names.split()}


_OWN_REDUCTION = "truezero sums gradients itself. Call engine.allreduce_gradients() to do it early"
_WHOLE_TENSORS = "Use the safe_get_ and safe_set_ functions of deepspeed.utils"

OF_ENGINE = _by_name(
    {
        "set_data_post_process_func set_custom_curriculum_learning_schedule data_efficiency_config "
        "data_sampling_config curriculum_learning_config random_ltd_config random_ltd_initialize": (
            "truezero has no curricula or token dropping. Do that in your sampler and collate function"
        ),
        "flops_profiler flops_profiler_recompute_fwd_factor flops_profiler_module_depth "
        "flops_profiler_top_modules flops_profiler_detailed print_forward_breakdown "
        "get_wall_clock_timers timers tput_timer engine_timers": (
            "Set wall_clock_breakdown and steps_per_print in the config, or use torch.profiler"
        ),
        "autotuning_start_profile_step autotuning_end_profile_step autotuning_metric_path autotuning_model_info_path "
        "autotuning_metric autotuning_profile_model_info": "`truezero plan` recommends a config",
        "tensor_parallel_config train_batch eval_batch": (
            "truezero has no tensor or pipeline parallelism. Use ZeRO stage 3"
        ),
        "load_moe_state_dict": "load_checkpoint() loads the experts too, with any autoep_size",
        "swap_tensor_config aio_config": "NVMe offload needs only nvme_path",
        "allreduce_bucket allreduce_and_copy allreduce_no_retain buffered_allreduce_fallback sparse_allreduce "
        "sparse_allreduce_no_retain sparse_allreduce_bucket sparse_all_gather": _OWN_REDUCTION,
        "all_gather_scalar": "Call torch.distributed.all_gather",
        "clip_fp32_gradients": "step() clips, as gradient_clipping in the config says",
        "collect_python_gc": "Call gc.collect()",
        "get_optimizer_configuration": "Read engine.optimizer.param_groups",
        "get_autosp_backend get_autotp_backend get_deepcompile_backend get_deepspeed_compile_backend get_compile_time "
        "register_compile_pass": "truezero has no DeepCompile. engine.compile() takes the options of torch.compile",
        "checkpoint_engine": "Call engine.save_checkpoint() and engine.load_checkpoint()",
    }
)

OF_OPTIMIZER = _by_name(
    {
        "bit16_groups bit16_groups_flat fp16_groups fp16_groups_flat fp16_partitioned_groups "
        "fp32_groups_flat_partition fp16_partitioned_groups_flat fp32_partitioned_groups_flat "
        "single_partition_of_fp32_groups averaged_gradients "
        "grad_partitions_flat_buffer get_fp32_grad_partitions get_fp32_grad_for_param set_fp32_grad_for_param "
        "get_full_hp_param set_full_hp_param get_local_fp32_param set_local_hp_param get_local_fp32_grad_for_param "
        "set_local_grad_for_param update_fp32_grad_for_param_vectorized get_hp_param_device": _WHOLE_TENSORS,
        "reduce_gradients overlapping_partition_gradients_reduce_epilogue independent_gradient_partition_epilogue "
        "allreduce_bucket": _OWN_REDUCTION,
        "backward backward_prologue backward_epilogue scale_if_loss": "Call engine.backward or engine.scale",
        "check_overflow has_overflow": "Read optimizer.overflow after the step",
        "scaled_global_norm get_grad_norm_direct unscale_and_clip_grads": "Read engine.get_global_grad_norm()",
        "update_lp_params invalidate_secondary_tensor checkpoint_event_prologue checkpoint_event_epilogue": (
            "Remove the call: copies of the weights follow their masters by themselves"
        ),
        "quantize_nontrainable_params": "Set zero_quantized_nontrainable_weights in the config",
        "is_gradient_accumulation_boundary set_gradient_accumulation_boundary destroy": "Call it on the engine",
    }
)


def missing_attribute(owner: str, wrapped: object, name: str, lacking: Mapping[str, str]) -> AttributeError:
    """The error for a name that neither the engine or optimizer has, nor the model or optimizer that it wraps."""
    if name in lacking:
        return AttributeError(f"DeepSpeed's {owner}.{name} is not available in truezero. {lacking[name]}.")
    nor = "" if wrapped is None else f", and nor has the {type(wrapped).__name__} inside it"
    return AttributeError(
        f"truezero's {owner} has no attribute {name!r}{nor}. If that is one of DeepSpeed's internals, see the "
        "manual (docs/reference/engine.md) for what truezero offers."
    )
