"""What the cache stays out of, because the blocks could not be identified safely."""

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

# The classes by which vLLM turns prefix caching off for a model, as its blocks depend on more than
# the tokens before them.
WITHOUT_PREFIX_CACHING = frozenset(
    [
        "HrmTextForCausalLMConfig",
        "NemotronDecisionConfig",
        "Qwen3_5ForSlotDecisionConfig",
        "UnlimitedOCRForCausalLMConfig",
    ]
)


class Bypass(Exception):
    """Why an engine, or one request, must be served without the cache."""


def check_engine(config: VllmConfig) -> None:
    """Raises `Bypass` if no block of an engine so configured may be kept."""
    algorithm = config.cache_config.prefix_caching_hash_algo
    if not algorithm.startswith("sha256"):
        raise Bypass(
            f"{algorithm} block hashes can collide and are seeded at random "
            "(use --prefix-caching-hash-algo sha256)"
        )


def check_model(config: VllmConfig, kv_config: KVCacheConfig) -> None:
    """Raises `Bypass` if the model cannot continue from stored blocks. vLLM asks no such thing."""
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    model = config.model_config
    if not kv_config.prefix_cacheable_group_ids:
        raise Bypass("the model has no KV cache that can be reused")
    if config.cache_config.enable_prefix_caching:
        return
    if kv_config.has_mamba_layers:
        raise Bypass("recurrent layers keep their states only with --enable-prefix-caching")
    adjusters = {it.__name__ for it in MODELS_CONFIG_MAP.get(model.architecture, object).__mro__}
    if not model.is_prefix_caching_supported or adjusters & WITHOUT_PREFIX_CACHING:
        raise Bypass("vLLM's prefix caching does not support this model or its pooling")
