"""The connector for a model that vLLM's offloading would refuse, or would restore wrongly."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1, SupportsHMA
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata


class NoOrders(KVConnectorMetadata):
    """vLLM sends the workers something at every step."""


class IdleConnector(KVConnectorBase_V1, SupportsHMA):
    """Finds nothing and stores nothing."""

    requires_kv_delivery = False
    has_unordered_loads = False

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _ignore
    update_state_after_alloc = _ignore

    def get_num_new_matched_tokens(self, *_: Any) -> tuple[int, bool]:
        """No tokens."""
        return 0, False

    def build_connector_meta(self, *_: Any) -> NoOrders:
        """No jobs."""
        return NoOrders()

    def request_finished_all_groups(self, *_: Any) -> tuple[bool, None]:
        """The request's blocks may be freed."""
        return False, None
