"""Checks and completes an engine's whole configuration, of which a connector is shown a part."""

import logging
import re

from vllm.config import VllmConfig

import rewarm
from rewarm.vllm import hooks
from rewarm.vllm.config import nesting

BACKENDS_WITHOUT_CONNECTORS = ("ROCM_ATTN", "ROCM_RDNA_ATTN")
REPLACEMENT_BACKENDS = ("TRITON_ATTN", "ROCM_AITER_UNIFIED_ATTN")
_LOGIN = re.compile(r"(?<=://)\S*@")


def observe_configs() -> None:
    """Acts on each configuration as vLLM completes it, even one that has just imported rewarm."""
    hooks.after(VllmConfig, "_verify_kv_transfer_compat", _complete)
    logging.getLogger("vllm.entrypoints.common.startup").addFilter(_hide_passwords)


def _hide_passwords(record: logging.LogRecord) -> bool:
    """vLLM logs its arguments, and so a `remote` among them."""
    record.msg, record.args = _LOGIN.sub("***@", record.getMessage()), ()
    return True


def _complete(config: VllmConfig) -> None:
    if nesting.own_config(config.kv_transfer_config) is not None:
        nesting.prepare(config.kv_transfer_config)
        _check_backends(config)


def _check_backends(config: VllmConfig) -> None:
    """vLLM would stop the start too, but in a worker, and would name no way out."""
    attention, speculation = config.attention_config, config.speculative_config
    chosen = [attention.backend, *attention.backend_per_kind.values()]
    chosen.append(speculation and speculation.attention_backend)
    for backend in chosen:
        if backend is not None and backend.name in BACKENDS_WITHOUT_CONNECTORS:
            anywhere, with_aiter = REPLACEMENT_BACKENDS
            raise rewarm.InvalidArgument(
                f"vLLM's {backend.name} attention back end supports no KV connector, so rewarm "
                f"cannot work with it: use --attention-backend {anywhere}, or {with_aiter} where "
                "AITER is installed, or leave the choice to vLLM"
            )
