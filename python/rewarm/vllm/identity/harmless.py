"""The settings that do not count towards a namespace, reviewed against vLLM 0.36.

A setting belongs here if it changes neither what a block means nor how it is laid out. It may
change rounding, as the size of a batch does. A setting that is not listed counts.
"""

import re


def _names(*groups: str) -> frozenset[str]:
    return frozenset(" ".join(groups).split())


# By the name of the class that has the fields, or of one of its bases.
FIELDS = {
    "VllmConfig": _names(
        # When and how the same computation runs. The KV cache's own groups are counted.
        "scheduler_config compilation_config optimization_level performance_mode offload_config",
        # The weights' digest stands for these. `lora_config` counts in an adapter's keys.
        "load_config model_share_config lora_config weight_transfer_config",
        # What happens to the logits.
        "structured_outputs_config reasoning_config watermark_config aux_output_config",
        # Operations.
        "observability_config logging_config profiler_config watchdog_config shutdown_timeout",
        "kv_transfer_config kv_events_config ec_events_config ec_transfer_config",
        "ec_manager_config instance_id",
    ),
    "ModelConfig": _names(
        # Where the model came from. The digest and the resulting `hf_config` stand for these.
        "model model_weights revision hf_config_path config_format hf_overrides hf_token",
        # Text to tokens. Keys are hashes of tokens.
        "tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init renderer_num_workers",
        "io_processor_plugin allowed_local_media_path allowed_media_domains enable_prompt_embeds",
        # What happens to the logits.
        "return_sampling_mask max_logprobs logprobs_mode use_fp64_gumbel enable_trace_replay",
        "generation_config override_generation_config masked_token_ids logits_processors",
        # Operations.
        "served_model_name enforce_eager enable_sleep_mode sleep_preserve_parameter_names",
        "sleep_mode_backend sleep_mode_offload_cudagraph enable_nccl_comm_suspend",
        "checkpoint_prepare_on_startup enable_cumem_allocator",
    ),
    "PreTrainedConfig": _names("_name_or_path name_or_path _commit_hash transformers_version"),
    "MultiModalConfig": _names(
        # How media reaches the worker. Keys cover the tensors that arrive.
        "mm_processor_cache_gb mm_processor_cache_type mm_shm_cache_max_object_size_mb",
        "mm_shm_cache_buffer_name mm_tensor_ipc mm_ipc_gpu_memory_gb skip_mm_profiling",
        "mm_hasher_algorithm media_io_kwargs",
    ),
    "LoRAConfig": _names("max_loras max_cpu_loras max_lora_rank default_mm_loras"),
    "SpeculativeConfig": _names(
        # Where the drafter came from, and the settings that are counted already.
        "model revision draft_load_config target_model_config target_parallel_config",
    ),
    "CacheConfig": _names(
        # How many blocks there are.
        "gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks num_cpu_blocks",
        "num_gpu_blocks_override kv_cache_size_tokens kv_cache_max_concurrency",
        "enable_extensible_kv_cache _extensible_kv_cache_resolved",
        "kv_offloading_size kv_offloading_backend",
        # Which blocks of a window or a recurrent layer are kept.
        "prefix_cache_retention_interval",
        # How the block size was arrived at.
        "user_specified_block_size _block_size_resolved",
    ),
    "ParallelConfig": _names(
        # Which replica this is, and how many there are.
        "data_parallel_size data_parallel_size_local data_parallel_rank data_parallel_rank_local",
        "data_parallel_index data_parallel_backend data_parallel_external_lb dp_sync_interval",
        "data_parallel_hybrid_lb elastic_ep_max_dp_size _api_process_count _api_process_rank",
        # Addresses and timeouts.
        "data_parallel_master_ip data_parallel_master_port data_parallel_rpc_port master_addr",
        "master_port _data_parallel_master_port_list _coord_store_port all2all_timeout_seconds",
        "data_parallel_coordinator_startup_timeout_seconds distributed_timeout_seconds",
        "cpu_distributed_timeout_seconds enable_fault_tolerance fault_tolerance_config",
        # Where the processes run. The rank within the model is counted on its own.
        "rank node_rank nnodes distributed_executor_backend max_parallel_loading_workers",
        "placement_group ray_runtime_env ray_workers_use_nsight assigned_physical_gpu_ids",
        "numa_bind _numa_bind_auto numa_bind_nodes numa_bind_cpus enable_shm_tensor_arena",
    ),
    "DeviceConfig": _names("device"),  # `device_type` is counted.
    "KernelConfig": _names(
        "enable_flashinfer_autotune enable_flashinfer_mm_encoder_autotune enable_jit_warmup",
        "enable_rocm_segmented_attn_autotune enable_rocm_aiter_gemm_warmup enable_cutedsl_warmup",
    ),
}

# Beyond those that vLLM leaves out of its own compile cache's key: addresses, limits, logs,
# placement and the front end.
VARIABLES = re.compile(
    r"VLLM_(DP_|RAY_|NIXL_|P2P_|MOONCAKE_|BUILD_|IMAGE_TAG|USAGE_|LORA_|CONFIGURE_LOGGING|LOG_"
    r"|CPU_OMP_THREADS_BIND|CPU_NUM_OF_RESERVED_CPU|PROCESS_NAME_PREFIX|TARGET_DEVICE"
    r"|ALLOW_INSECURE_SERIALIZATION|ALLOW_RUNTIME_LORA_UPDATING|DISABLE_(LOG_|COMPILE_CACHE)"
    r"|.*(_TIMEOUT|_HOST$|_PORT$|_PATH$))"
)
