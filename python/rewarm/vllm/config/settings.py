"""Checks the plug-in's settings, and completes vLLM's configuration for it."""

import os
from collections.abc import Mapping
from typing import Any

from vllm.config import KVTransferConfig

import rewarm

# The options of vLLM's offloading that are safe here. The others change what a key holds, or turn
# a failed load into a crash.
_VLLM_OPTIONS = ("access_mode", "offload_prompt_only")
NAMES = (*rewarm.SETTINGS, "always_load")
_FLAGS = ("always_load", "offload_prompt_only")
_WORDS = {"true": True, "1": True, "yes": True, "on": True}
_WORDS |= {"false": False, "0": False, "no": False, "off": False, "": False}
_SPEC = {"spec_name": "RewarmSpec", "spec_module_path": "rewarm.vllm.connector.spec"}


class _ModulePath(str):
    """The plug-in's module path. A process that unpickles it has to import the plug-in.

    vLLM itself imports a connector in a worker only after the model has loaded, which is too late
    to see which files were read.
    """

    __slots__ = ()


def prepare(config: KVTransferConfig) -> None:
    """Stops the start at a mistaken setting, and sets what the plug-in needs of vLLM."""
    extra = config.kv_connector_extra_config
    known = (*NAMES, *_VLLM_OPTIONS)
    for name, value in extra.items():
        if name not in known and (name, value) not in _SPEC.items():
            raise rewarm.InvalidArgument(
                f"rewarm has no setting {name!r}: kv_connector_extra_config takes "
                + ", ".join(known)
            )
    for name in _FLAGS:
        flag(extra, name)
    if config.kv_role != "kv_both":
        raise rewarm.InvalidArgument(
            f"rewarm needs kv_role 'kv_both', not {config.kv_role!r}: "
            "to only load or only store, set access_mode to 'read' or 'write'"
        )
    config.kv_connector_extra_config = extra | _SPEC
    config.kv_load_failure_policy = "recompute"
    config.kv_connector_module_path = _ModulePath(config.kv_connector_module_path)


def flag(extra: Mapping[str, Any], name: str) -> bool:
    """A setting that is off unless it, or else its `REWARM_*` variable, turns it on."""
    variable = f"REWARM_{name.upper()}"
    source, value = name, extra.get(name)
    if value is None:
        source, value = variable, os.environ.get(variable, "")
    if (meaning := _WORDS.get(str(value).strip().lower())) is None:
        raise rewarm.InvalidArgument(f"{source} must be true or false, not {value!r}")
    return meaning


def is_prepared(config: KVTransferConfig) -> bool:
    """False for the short-lived copies that vLLM makes for a connector inside another."""
    return isinstance(config.kv_connector_module_path, _ModulePath)


def open_store(config: KVTransferConfig | None, **overrides: Any) -> rewarm.Store:
    """Opens the store that the plug-in's part of the configuration names, if there is one."""
    extra = {} if config is None else config.kv_connector_extra_config
    settings = {name: extra[name] for name in rewarm.SETTINGS if extra.get(name) is not None}
    if not os.environ.get("REWARM_HBM"):
        settings.setdefault("hbm", 0)  # vLLM has already claimed the GPU's memory.
    if not os.environ.get("REWARM_DAILY_WRITES"):
        settings.setdefault("daily_writes", "1dwpd")  # What data centre drives are rated for.
    return rewarm.Store(**settings | overrides)
