"""The vLLM plug-in: keeps KV blocks in a rewarm store, and restores them from it.

vLLM selects it with this `--kv-transfer-config`:

    {"kv_connector": "OffloadingConnector", "kv_connector_module_path": "rewarm.vllm",
     "kv_role": "kv_both"}

`--load-format rewarm` loads the weights through the same store.
"""

import vllm

from rewarm import InvalidArgument

SUPPORTED_VLLM = "0.36"

# vLLM's connector interface changes between releases, so check before importing any of it.
if vllm.__version__.split(".")[:2] != SUPPORTED_VLLM.split("."):
    raise InvalidArgument(
        f"this rewarm works with vLLM {SUPPORTED_VLLM}.x, and vLLM {vllm.__version__} is "
        f"installed: install 'vllm=={SUPPORTED_VLLM}.*', or a rewarm made for your vLLM"
    )

from rewarm.vllm.config.engine import observe_configs  # noqa: E402
from rewarm.vllm.connector.offloading import OffloadingConnector  # noqa: E402
from rewarm.vllm.identity.provenance import observe_loads  # noqa: E402
from rewarm.vllm.loader import register  # noqa: E402

observe_configs()
observe_loads()
register()

__all__ = ["OffloadingConnector", "register"]
