"""Finds the plug-in among the members of a `MultiConnector`.

vLLM shows a member only a short-lived copy of its own part of the configuration.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from vllm.config import KVTransferConfig

import rewarm
from rewarm.vllm.config import settings
from rewarm.vllm.log import logger


def prepare(outer: KVTransferConfig) -> None:
    """Does for a member what `settings.prepare` does for a connector that stands alone."""
    members = list(_own_members(outer.kv_connector_extra_config))
    if len(members) > 1:
        raise rewarm.InvalidArgument(
            f"{outer.kv_connector} lists rewarm {len(members)} times: list it once, and give it "
            "several directories in `dir`"
        )
    for member in members:
        own = _prepared(member)
        member["kv_connector_extra_config"] = own.kv_connector_extra_config
        member["kv_connector_module_path"] = own.kv_connector_module_path
        if outer.kv_load_failure_policy != "recompute":
            outer.kv_load_failure_policy = "recompute"
            logger.info(
                "rewarm: a failed load by any member of %s is recomputed", outer.kv_connector
            )


def own_config(config: KVTransferConfig | None) -> KVTransferConfig | None:
    """The plug-in's part of an engine's connector configuration, if it has one."""
    if config is None or settings.is_prepared(config):
        return config
    return next(map(_prepared, _own_members(config.kv_connector_extra_config)), None)


def _own_members(extra: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for member in extra.get("connectors", ()):
        if str(member.get("kv_connector_module_path")).startswith("rewarm."):
            yield member
        else:
            yield from _own_members(member.get("kv_connector_extra_config", {}))


def _prepared(member: Mapping[str, Any]) -> KVTransferConfig:
    config = KVTransferConfig(**member)
    settings.prepare(config)
    return config
