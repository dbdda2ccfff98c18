"""The names that DeepSpeed 0.20.3 documents for ZeRO training, and the public methods of its engine."""

ENGINE = """
    destroy collect_python_gc get_batch_info set_train_batch_size set_train_micro_batch_size
    set_data_post_process_func set_custom_curriculum_learning_schedule get_global_grad_norm
    checkpoint_serialization_enabled checkpoint_writer_enabled checkpoint_tag_validation_enabled
    checkpoint_tag_validation_fail data_efficiency_enabled data_efficiency_config data_sampling_enabled
    data_sampling_config curriculum_learning_enabled curriculum_learning_config random_ltd_enabled random_ltd_config
    random_ltd_initialize get_data_parallel_rank get_tensor_parallel_rank get_model_parallel_rank
    get_sequence_parallel_group wall_clock_breakdown flops_profiler_enabled flops_profiler_recompute_fwd_factor
    flops_profiler_profile_step flops_profiler_module_depth flops_profiler_top_modules flops_profiler_detailed
    flops_profiler_output_file memory_breakdown autotuning_enabled autotuning_start_profile_step
    autotuning_end_profile_step autotuning_metric_path autotuning_model_info_path autotuning_metric
    autotuning_profile_model_info train_batch_size train_micro_batch_size_per_gpu optimizer_name optimizer_params
    optimizer_legacy_fusion scheduler_name scheduler_params zero_optimization zero_allow_untested_optimizer
    zero_force_ds_cpu_optimizer zero_reduce_scatter zero_overlap_comm zero_offload_optimizer zero_offload_param
    zero_use_cpu_optimizer zero_cpu_offload zero_partial_offload super_offload cpuadam_cores_perc
    zero_sub_group_size zero_optimization_stage compile_zero_optimization_stage compile_autosp compile_autotp
    uses_parallelization_pass_only zero_reduce_bucket_size zero_multi_rank_bucket_allreduce
    zero_allgather_bucket_size zero_compute_grad_norm zero_retain_gpu_grad_partition_until_step
    zero_optimization_partition_gradients zero_optimization_partition_weights is_first_weights_partition_group
    zero_contiguous_gradients zero_load_from_fp32_weights zero_elastic_checkpoint zero_nvme_offload_optimizer
    zero_max_live_parameters zero_max_reuse_distance zero_prefetch_bucket_size zero_module_granularity_threshold
    zero_param_persistence_threshold zero_model_persistence_threshold zero_gather_16bit_weights_on_model_save
    zero_legacy_stage1 zero_ignore_unused_parameters zero_save_muon_momentum_buffer_in_memory tensor_parallel_config
    autotp_size fp16_enabled bfloat16_enabled fp16_master_weights_and_gradients bf16_master_weights_and_gradients
    bf16_optimizer_states torch_autocast_enabled torch_autocast_dtype torch_autocast_lower_precision_safe_modules
    fp16_auto_cast loss_scale gradient_accumulation_steps managed_gradient_accumulation use_node_local_storage
    load_universal_checkpoint log_level communication_data_type postscale_gradients gradient_predivide_factor
    steps_per_print zero_allgather_partitions zero_round_robin_gradients zero_parameter_alignment
    zero_hpz_partition_size zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients
    zero_log_trace_cache_warnings zero_allgather_sequential is_sanity_checks_enabled dump_state gradient_clipping
    dynamic_loss_scale initial_dynamic_scale dynamic_loss_scale_args swap_tensor_config aio_config zenflow_config
    get_data_types get_optimizer_configuration is_map_style_dataset is_iterable_style_dataset dataloader_drop_last
    was_step_applied deepspeed_io train eval forward print_forward_breakdown allreduce_gradients no_sync
    coalesce_grad_reduction scale backward is_gradient_accumulation_boundary set_gradient_accumulation_boundary
    zero_grad clip_fp32_gradients step get_wall_clock_timers get_lr get_type get_mom allreduce_bucket
    allreduce_and_copy allreduce_no_retain buffered_allreduce_fallback sparse_allreduce_no_retain
    sparse_allreduce_bucket sparse_allreduce sparse_all_gather all_gather_scalar module_state_dict
    load_moe_state_dict load_module_state_dict load_checkpoint save_checkpoint save_fp16_model save_16bit_model
    empty_partition_cache get_autosp_backend get_autotp_backend get_deepcompile_backend
    get_deepspeed_compile_backend compile get_compile_time register_compile_pass is_deepcompile_enabled
    is_deepcompile_active is_compiled offload_states reload_states dp_world_size mp_world_size mpu
    data_parallel_group global_steps global_samples micro_steps skipped_steps global_rank local_rank world_size
    device module optimizer lr_scheduler training_dataloader monitor config basic_optimizer train_batch eval_batch
""".split()  # noqa: SIM905

OPTIMIZER = """
    backward check_overflow clip_grad cur_scale destroy dynamic_loss_scale empty_partition_cache get_lr has_overflow
    load_state_dict loss_scale loss_scaler offload_states optimizer overflow override_loss_scale param_groups
    parameter_offload quantize_nontrainable_params refresh_fp32_params reload_states set_lr state state_dict step
    zero_grad _get_loss_scale _set_loss_scale
""".split()  # noqa: SIM905

# By module.
PATHS = {
    "": """
        initialize init_distributed add_config_arguments init_inference default_inference_config tp_model_init
        DeepSpeedEngine DeepSpeedConfig DeepSpeedConfigError DeepSpeedOptimizer DeepSpeedDataLoader
        DeepSpeedTransformerConfig DeepSpeedTransformerLayer InferenceEngine PipelineEngine PipelineModule OnDevice
        get_accelerator log_dist logger version __version__ __git_hash__ __git_branch__ git_version_info.version
        """,
    "zero": """
        Init GatheredParameters register_external_parameter unregister_external_parameter TiledLinear
        TiledLinearReturnBias ZeroParamStatus ZeroParamType unwrap_model_for_generation
        """,
    "checkpointing": """
        checkpoint non_reentrant_checkpoint configure is_configured reset CheckpointFunction get_cuda_rng_tracker
        model_parallel_cuda_manual_seed CudaRNGStatesTracker
        """,
    "comm": "all_reduce barrier broadcast configure get_rank get_world_size init_distributed log_summary",
    "utils": """
        safe_get_full_fp32_param safe_get_full_grad safe_get_full_optimizer_state safe_get_local_fp32_param
        safe_get_local_grad safe_get_local_optimizer_state safe_set_full_fp32_param safe_set_full_grad
        safe_set_full_optimizer_state safe_set_local_fp32_param safe_set_local_grad safe_set_local_optimizer_state
        safe_update_full_grad_vectorized set_z3_leaf_module set_z3_leaf_modules set_z3_leaf_modules_by_name
        set_z3_leaf_modules_by_suffix unset_z3_leaf_modules get_z3_leaf_modules z3_leaf_module z3_leaf_parameter
        RepeatingLoader OnDevice instrument_w_nvtx log_dist log_dist_once groups.get_data_parallel_rank
        """,
    "utils.zero_to_fp32": """
        get_fp32_state_dict_from_zero_checkpoint load_state_dict_from_zero_checkpoint
        convert_zero_checkpoint_to_fp32_state_dict
        """,
    "checkpoint.utils": "clone_tensors_for_torch_save",
    "ops": "adam.FusedAdam adam.DeepSpeedCPUAdam adagrad.DeepSpeedCPUAdagrad lamb.FusedLamb lion.FusedLion",
    "runtime.lr_schedules": """
        LRRangeTest OneCycle WarmupLR WarmupDecayLR WarmupCosineLR add_tuning_arguments get_config_from_args
        get_lr_from_config parse_arguments ONE_CYCLE WARMUP_LR WARMUP_MAX_LR TOTAL_NUM_STEPS VALID_LR_SCHEDULES
        """,
    "runtime.zero": """
        config.DeepSpeedZeroConfig config.ZeroStageEnum offload_config.DeepSpeedZeroOffloadParamConfig
        offload_config.DeepSpeedZeroOffloadOptimizerConfig offload_config.OffloadStateTypeEnum
        offload_states.get_state_devices utils.is_zero_param stage3.DeepSpeedZeroOptimizer_Stage3
        stage3.estimate_zero3_model_states_mem_needs_all_live stage3.estimate_zero3_model_states_mem_needs_all_cold
        stage_1_and_2.estimate_zero2_model_states_mem_needs_all_live
        stage_1_and_2.estimate_zero2_model_states_mem_needs_all_cold
        """,
    "runtime": """
        checkpoint_engine.torch_checkpoint_engine.TorchCheckpointEngine fp16.onebit.adam.OnebitAdam
        pipe.topology.ProcessTopology utils.see_memory_usage
        """,
    "moe": "layer.MoE",
    "monitor": "config.DeepSpeedMonitorConfig",
    "profiling": "flops_profiler.FlopsProfiler",
    "autotuning": "autotuner.Autotuner",
}
