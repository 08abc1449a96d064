"""`--load-format rewarm`: vLLM's own loader, with the tensors read through a store."""

import dataclasses
import functools
import re
import tempfile
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, cast

import huggingface_hub.constants
import torch
from vllm.config import LoadConfig, ModelConfig, get_current_vllm_config_or_none
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.model_executor.models.utils import PPMissingLayer

import rewarm
from rewarm.vllm import pages
from rewarm.vllm.config.nesting import own_config
from rewarm.vllm.config.settings import open_store
from rewarm.vllm.identity import provenance
from rewarm.vllm.log import logger
from rewarm.weights import Weights

_Tensors = Generator[tuple[str, torch.Tensor], None, None]
# A stream's read-ahead, with room to spare.
_AHEAD_BYTES = 1 << 30
_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})/?$")

# The weights of each part of each model. They stay open so that nothing evicts them.
_in_use: dict[tuple[int, str], Weights] = {}


def _origin(source: DefaultModelLoader.Source) -> tuple[str, str | None]:
    """Where the weights are, and their revision."""
    path = source.model_or_path
    # Offline, vLLM names Hugging Face's cache, which has only the small files of a model of ours.
    found = _SNAPSHOT.search(path) if huggingface_hub.constants.HF_HUB_OFFLINE else None
    if found and not any(Path(path).glob("*.safetensors")):
        return found[1].replace("--", "/"), found[2]
    # The commit that vLLM took the configuration from, and not the branch, which may move.
    return path, getattr(source.revision, "resolved", None) or source.revision


class RewarmLoader(DefaultModelLoader):
    """Reads safetensors through a store, and leaves all else to its base."""

    counter_before_loading_weights: float

    def __init__(self, load_config: LoadConfig) -> None:
        extra = dict(load_config.model_loader_extra_config)
        self._settings = {name: extra.pop(name) for name in rewarm.SETTINGS if name in extra}
        self._location: str | None = extra.pop("source", None)
        # The folder that stands for it. A drafter, or a reload from elsewhere, names another.
        self._stand_in: str | None = extra.pop("source_of", None)
        self._model: torch.nn.Module | None = None
        super().__init__(
            dataclasses.replace(load_config, load_format="auto", model_loader_extra_config=extra)
        )

    def download_model(self, model_config: ModelConfig) -> None:
        """Does nothing: the load fetches as it goes, and `rewarm pull` ahead of it."""

    def get_all_weights(self, model_config: ModelConfig, model: torch.nn.Module) -> _Tensors:
        self._model = model
        try:
            with pages.filling(model):
                yield from super().get_all_weights(model_config, model)
        finally:
            self._model = None

    def _get_weights_iterator(self, source: DefaultModelLoader.Source) -> _Tensors:
        config = get_current_vllm_config_or_none()
        location = self._location if source.model_or_path == self._stand_in else None
        name, revision = _origin(source) if location is None else (location, None)
        open_weights = functools.partial(Weights, revision=revision, prefers_consolidated=True)
        obstacle = self._obstacle(source, is_in_bucket=location is not None)
        if obstacle is not None and location is not None:
            raise rewarm.InvalidArgument(f"{obstacle}: copy {location} to a folder, and serve that")
        try:
            if obstacle is not None:
                raise rewarm.InvalidArgument(obstacle)
            transfer = None if config is None else own_config(config.kv_transfer_config)
            weights = open_weights(open_store(transfer, **self._settings | {"hbm": 0}), name)
        except rewarm.Error as error:
            if location is None:
                logger.warning("rewarm leaves the weights to vLLM's own loader: %s", error)
                return cast(_Tensors, super()._get_weights_iterator(source))
            logger.warning("rewarm tries the weights again with no cache: %s", error)
            self._scratch = tempfile.TemporaryDirectory(prefix="rewarm-")
            weights = open_weights(
                rewarm.Store(self._scratch.name, hbm=0, dram="64MiB", disk=0), name
            )
        _in_use[id(self._model), source.prefix] = weights
        self.counter_before_loading_weights = (
            self.counter_before_loading_weights or time.perf_counter()
        )
        return self._stream(weights, source)

    def _obstacle(self, source: DefaultModelLoader.Source, is_in_bucket: bool) -> str | None:
        """Why only vLLM knows which files to read, or how."""
        from vllm import envs

        if source.subfolder is not None or source.allow_patterns_overrides is not None:
            return "the model picks its own files"
        if self.load_config.safetensors_load_strategy == "torchao":
            return "torchao's tensors have to be rebuilt"
        if is_in_bucket:
            return None
        if self._encoder_only_lm_prefixes is not None:
            return "--mm-encoder-only picks the files"
        return "the model comes from ModelScope" if envs.VLLM_USE_MODELSCOPE else None

    def _stream(self, weights: Weights, source: DefaultModelLoader.Source) -> _Tensors:
        hashes = provenance.note_weights(weights.digest)
        tensors = weights.stream(self._device(weights), only=self._needs(source), hashes=hashes)
        count, waited_seconds, asked_at = 0, 0.0, time.perf_counter()
        for name, tensor in tensors:
            waited_seconds += time.perf_counter() - asked_at
            count += 1
            yield source.prefix + name, tensor
            asked_at = time.perf_counter()
        origins = ("cache_bytes", "remote_bytes", "source_bytes")
        logger.info(
            "rewarm read %d of %d tensors: %.2f GB from the cache, %.2f from the remote tier and "
            "%.2f from the source. vLLM waited %.2f s for them",
            count,
            len(weights.tensors),
            *(weights.traffic.get(origin, 0) / 1e9 for origin in origins),
            waited_seconds,
        )

    def _needs(self, source: DefaultModelLoader.Source) -> Callable[[str], bool]:
        """Says of a checkpoint's tensor whether this rank has a use for it."""
        modules = self._model.named_modules() if self._model is not None else ()
        # Only numbered layers: a stage that lacks the embedding may still tie its head to it.
        other_stages = tuple(
            f"{name}."
            for name, module in modules
            if isinstance(module, PPMissingLayer) and name.rpartition(".")[2].isdigit()
        )
        return lambda name: (
            not (source.prefix + name).startswith(other_stages)
            and not (source.is_unused_weight and source.is_unused_weight(name))
            and not should_skip_weight(name, self.local_expert_ids)
        )

    def _device(self, weights: Weights) -> Any:
        """The model's GPU, which then decodes the tensors, if it has room for those in flight."""
        parameters = self._model.parameters() if self._model is not None else ()
        gpu = next((it.device for it in parameters if it.device.type == "cuda"), None)
        if gpu is None:
            return "cpu"
        largest_bytes = max((info.size_bytes for info in weights.tensors), default=0)
        has_room = torch.cuda.mem_get_info(gpu)[0] > _AHEAD_BYTES + 4 * largest_bytes
        return gpu if has_room else "cpu"


@functools.cache
def register() -> None:
    """Makes the load format known. vLLM calls this in each of its processes."""
    register_model_loader("rewarm")(RewarmLoader)
    provenance.trust(RewarmLoader)
