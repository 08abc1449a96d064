"""Hands vLLM's offloading its two halves."""

from typing import Any

from vllm.v1.kv_offload.base import CanonicalKVCaches, OffloadingMetricMetadata, OffloadingSpec
from vllm.v1.kv_offload.config import OffloadingConfig

from rewarm.vllm import metrics
from rewarm.vllm.config import settings
from rewarm.vllm.scheduler.planner import Planner
from rewarm.vllm.worker.mover import Mover


class RewarmSpec(OffloadingSpec):
    """Both halves idle until the connector, which can identify the model, starts them."""

    extra_config_keys = OffloadingSpec.extra_config_keys | frozenset(settings.NAMES)

    def __init__(self, config: OffloadingConfig) -> None:
        super().__init__(config)
        # The next turn of a chat starts with what the model said.
        self.offload_prompt_only = settings.flag(self.extra_config, "offload_prompt_only")

    @classmethod
    def build_metric_definitions(
        cls, extra_config: dict[str, Any]
    ) -> dict[str, OffloadingMetricMetadata]:
        """The plug-in's metrics, for vLLM's front end."""
        return metrics.DEFINITIONS

    def get_manager(self) -> Planner:
        """The scheduler's half."""
        return Planner(reads=self.access_mode.can_read)

    def get_worker(self, kv_caches: CanonicalKVCaches) -> Mover:
        """A worker's half."""
        return Mover(kv_caches)
