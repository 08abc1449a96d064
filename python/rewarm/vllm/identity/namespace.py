"""Names the namespace of a worker's blocks after everything that decides their bytes."""

import dataclasses
import enum
import hashlib
import inspect
import json
import os
import platform
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
import vllm
from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.platforms import current_platform
from vllm.transformers_utils.processor import get_processor_config
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.v1.core.kv_cache_utils import DEFAULT_NONE_HASH_SEED
from vllm.v1.kv_cache_interface import KVCacheConfig

import rewarm
from rewarm.vllm.identity import harmless
from rewarm.vllm.identity.bypass import Bypass

# Their values are the user's own text, which may hold a secret.
_PRIVATE_SECTIONS = ("environment", "additional_config")
_LONGEST_VALUE = 48


@dataclasses.dataclass(frozen=True)
class Identity:
    """A namespace: a digest of weights, and a hash of all else."""

    weights_digest: str
    setup_hash: str
    dtype: str | None
    info: dict[str, str]
    """For people. The store compares the keys that have a dot, and `rewarm ls` shows the rest."""

    @property
    def name(self) -> str:
        """The namespace's name."""
        return f"vllm-{_hash([self.weights_digest, self.setup_hash])}"

    def open(self, store: rewarm.Store) -> rewarm.Namespace:
        """The namespace in `store`."""
        weights = {"weights": self.weights_digest, "weights.digest": self.weights_digest[:12]}
        if "+" in self.weights_digest:
            weights["weights.digest"] = _hash(self.weights_digest)[:12]
        return store.namespace(self.name, self.dtype, info=self.info | weights)

    def with_weights(self, digest: str, model: str) -> "Identity":
        """The same worker's namespace, once it has loaded other weights."""
        return dataclasses.replace(self, weights_digest=digest, info=self.info | {"model": model})


def identify(
    config: VllmConfig,
    kv_config: KVCacheConfig,
    kv_caches: Mapping[str, torch.Tensor],
    weights_digest: str,
    model_classes: Sequence[type],
) -> Identity:
    """The namespace of the worker that holds `kv_caches`. Raises `Bypass`."""
    parallel = config.parallel_config
    backends = _attention_backends(config)
    # Under MLA, neighbouring ranks hold the same bytes, and share the first one's namespace.
    rank = parallel.rank % parallel.world_size
    rank -= rank % kv_config.kv_tp_replicas
    layout = {
        "backends": backends,
        "groups": kv_config.kv_cache_groups,
        "strides": [(it.layers, it.block_stride) for it in kv_config.kv_cache_tensors],
        "views": {name: (it.dtype, it.shape[1:]) for name, it in kv_caches.items()},
    }
    worker = {
        "rank": rank,
        "device": _device(),
        "attention": ",".join(sorted({backend.__name__ for backend in backends.values()})),
    }
    sections = _describe(config) | {
        "version": {it.__name__: str(it.__version__) for it in (vllm, torch, transformers)},
        "worker": worker,
        "code": {"model": f"#{_hash(_model_code(model_classes))}"},
        "preprocessor": _preprocessor(config.model_config),
        "environment": _environment(),
        "layout": {name: f"#{fingerprint(part)}" for name, part in layout.items()},
    }
    dtype = _main_dtype(kv_config, config.cache_config.cache_dtype)
    labels = {
        "model": config.model_config.model,
        "vllm": vllm.__version__,
        "device": worker["device"],
        "attention": worker["attention"],
        "rank": f"{rank}/{parallel.world_size}",
        "max_model_len": str(config.model_config.max_model_len),
        "block_size": str(config.cache_config.block_size),
        "kv_dtype": str(dtype),
    }
    # An option at the top of the configuration needs a dot too.
    named = {n if isinstance(it, dict) else f"config.{n}": it for n, it in sections.items()}
    fields = dict(field for name, it in named.items() for field in _fields(name, it))
    return Identity(weights_digest, _hash(sections), dtype, labels | fields)


def fingerprint(value: Any) -> str:
    """A hash of a part of the configuration, less its harmless fields."""
    return _hash(_describe(value))


def _fields(path: str, value: Any) -> Iterator[tuple[str, str]]:
    """Each value that is set within a description, by its dotted path, as short text."""
    if isinstance(value, dict):
        for name, item in value.items():
            if name != "class" or path.endswith("hf_config"):
                yield from _fields(f"{path}.{name}", item)
    elif value is not None:
        text = value if isinstance(value, str) else json.dumps(value)
        is_private = path.startswith(_PRIVATE_SECTIONS) and not isinstance(value, int | float)
        is_hidden = is_private or len(text) > _LONGEST_VALUE
        yield path, f"#{_hash(value)[:8]}" if is_hidden else text


def _hash(description: object) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


def _describe(value: Any) -> Any:
    """`value` as JSON data that is the same in every process, less its harmless fields."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {_describe_key(key): _describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((_describe(item) for item in value), key=_hash)
    if hasattr(value, "tolist") and not inspect.isclass(value):  # `repr` abridges an array.
        return value.tolist()
    if inspect.isclass(value) or inspect.isfunction(value):
        # Transformers puts the path of a model's own code in its module's name.
        return f"{value.__module__.rpartition('.')[2]}.{value.__qualname__}"
    if dataclasses.is_dataclass(value) and not isinstance(value, transformers.PreTrainedConfig):
        fields = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
    elif hasattr(value, "__dict__") and not callable(value):
        fields = vars(value)
    elif " at 0x" in (text := repr(value)):
        raise Bypass(f"the configuration holds a {type(value).__name__}, which has no identity")
    else:
        return text
    skipped = [harmless.FIELDS.get(base.__name__, ()) for base in type(value).__mro__]
    return {"class": type(value).__name__} | {
        name: _describe(item)
        for name, item in fields.items()
        if not any(name in names for names in skipped)
    }


def _describe_key(key: Any) -> str:
    return key if isinstance(key, str) else f"<{_describe(key)!r}>"


def _attention_backends(config: VllmConfig) -> dict[str, type]:
    """The back ends that vLLM chose, which the configuration usually leaves open."""
    return {
        name: layer.get_attn_backend()
        for name, layer in config.compilation_config.static_forward_context.items()
        if isinstance(layer, AttentionLayerBase)
    }


def _device() -> str:
    """Kernels pack a block to suit the instruction set."""
    if current_platform.is_cpu():
        amx = " AMX" if torch.cpu._is_amx_tile_supported() else ""
        return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}{amx}"
    capability = current_platform.get_device_capability()
    return f"{current_platform.device_name} {capability.as_version_str() if capability else ''}"


def _environment() -> dict[str, Any]:
    # vLLM starts each chain of block hashes from this, so engines that differ in it share nothing.
    seed = os.environ.get("PYTHONHASHSEED", DEFAULT_NONE_HASH_SEED)
    return {"PYTHONHASHSEED": None if seed == DEFAULT_NONE_HASH_SEED else seed} | {
        name: _describe(value)
        for name, value in envs.compile_factors().items()
        if name.startswith("VLLM_") and name in os.environ and not harmless.VARIABLES.match(name)
    }


def _preprocessor(model: ModelConfig) -> Any:
    """Some models scale and normalize pixels themselves, by the figures in these files."""
    if not model.is_multimodal_model:
        return {}
    files = {
        "processor": get_processor_config(model.model, model.revision),
        "image": model.hf_image_processor_config,
        "video": get_hf_file_to_dict("video_preprocessor_config.json", model.model, model.revision),
    }
    harmless_keys = harmless.FIELDS["PreTrainedConfig"]
    return {
        name: {key: _describe(it) for key, it in (file or {}).items() if key not in harmless_keys}
        for name, file in files.items()
    }


def _model_code(model_classes: Sequence[type]) -> list[str]:
    """Hashes of code that no version number covers: a plug-in's model, or a checkpoint's own."""
    modules = [it for name, it in sys.modules.items() if name.startswith("transformers_modules.")]
    modules += [sys.modules[model_class.__module__] for model_class in model_classes]
    files = [Path(file) for it in modules if (file := getattr(it, "__file__", None))]
    return sorted({hashlib.sha256(file.read_bytes()).hexdigest() for file in files})


def _main_dtype(kv_config: KVCacheConfig, cache_dtype: str) -> str | None:
    """The dtype of most of the cache's bytes, which steers the codec."""
    page_bytes: Counter[torch.dtype] = Counter()
    for group in kv_config.kv_cache_groups:
        for spec in group.kv_cache_specs.values():
            # A recurrent layer has several states, and its last is the largest.
            dtype = spec.dtypes[-1] if hasattr(spec, "dtypes") else getattr(spec, "dtype", None)
            if dtype is not None:
                page_bytes[dtype] += spec.page_size_bytes
    main = max(page_bytes, key=page_bytes.__getitem__, default=None)
    if main == torch.uint8 and cache_dtype in ("fp8", "fp8_e4m3", "fp8_e5m2"):
        return cache_dtype  # vLLM declares fp8 as bytes.
    return str(main).removeprefix("torch.") if main and main.is_floating_point else None
