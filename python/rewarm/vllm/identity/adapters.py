"""Names LoRA adapters by their content, which vLLM names by their path.

The scheduler claims a digest for each request, from the adapter's files. Each worker knows what it
really loaded, and moves no block under a claim that has proved false.
"""

import functools
import hashlib
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from vllm.lora.request import LoRARequest

import rewarm
from rewarm._native import Checkpoint
from rewarm.vllm import hooks
from rewarm.vllm.identity.bypass import Bypass

_FILES = _CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"


class Claim(NamedTuple):
    """That the adapter with this number has this content."""

    adapter_id: int
    digest: str
    reloads: bool
    """Whether the request makes the workers read the files again."""


class Claims:
    """The scheduler's side. A wrong guess here costs hits, and never gives a wrong block."""

    def __init__(self, memo_dir: str) -> None:
        self._memo_dir = memo_dir
        self._loaded: dict[int, str | None] = {}
        self._broken: set[str] = set()

    def make(self, adapter: LoRARequest) -> Claim:
        """What a request with this adapter will be computed with. Raises `Bypass`."""
        digest = self.expect(adapter)
        if digest is None:
            raise Bypass(f"requests with a LoRA adapter that has no readable {_TENSORS}")
        if digest != self._loaded[adapter.lora_int_id]:
            raise Bypass("requests with a LoRA adapter whose files have changed, until it reloads")
        if digest in self._broken:
            raise Bypass("requests with a LoRA adapter that was replaced under a running request")
        return Claim(adapter.lora_int_id, digest, adapter.load_inplace)

    def expect(self, adapter: LoRARequest) -> str | None:
        """Notes that workers load the adapter unless they have it. Returns its files' digest."""
        digest = None
        if (folder := _find(adapter.lora_path)) is not None:
            try:
                state = tuple(_state(folder / name) for name in _FILES)
                digest = _recall(folder, adapter.is_3d_lora_weight, self._memo_dir, state)
            except (OSError, ValueError, rewarm.Error):
                pass
        if adapter.load_inplace or adapter.lora_int_id not in self._loaded:
            self._loaded[adapter.lora_int_id] = digest
        return digest

    def forget(self, adapter_id: int) -> None:
        """Notes that the workers have dropped an adapter."""
        self._loaded.pop(adapter_id, None)

    def hear(self, loaded: Mapping[int, str | None], broken: Iterable[str]) -> None:
        """Takes the workers' word for what they have loaded."""
        self._loaded.update(loaded)
        self._broken.update(broken)


class Audit:
    """A worker's side."""

    def __init__(self, memo_dir: str) -> None:
        from vllm.lora.worker_manager import WorkerLoRAManager

        self._memo_dir = memo_dir
        self._loaded: dict[int, str | None] = {}
        self._broken: set[str] = set()
        self._news: tuple[dict[int, str | None], set[str]] = {}, set()
        hooks.around(WorkerLoRAManager, "_load_adapter", _note_load)
        _audits.add(self)

    def check(self, computed: Iterable[Claim]) -> None:
        """After a step. Under a false claim, vLLM's own memory now holds wrongly named blocks."""
        for claim in computed:
            if self._loaded.get(claim.adapter_id) != claim.digest:
                self._broken.add(claim.digest)
                self._news[1].add(claim.digest)

    def allows(self, claim: Claim, *, is_load: bool) -> bool:
        """Whether a job may move blocks under `claim`."""
        is_current = self._loaded.get(claim.adapter_id, claim.digest) == claim.digest
        return claim.digest not in self._broken and (is_current or claim.reloads or not is_load)

    def take_news(self) -> tuple[dict[int, str | None], set[str]]:
        """The arguments of `Claims.hear`."""
        news, self._news = self._news, ({}, set())
        return news

    def _note(self, adapter_id: int, name: Callable[[str], str] | None) -> None:
        try:
            digest = name(self._memo_dir) if name else None
        except (OSError, rewarm.Error):
            digest = None
        self._loaded[adapter_id] = self._news[0][adapter_id] = digest


_audits: weakref.WeakSet[Audit] = weakref.WeakSet()


def _find(path: str) -> Path | None:
    """Where vLLM will look, found without the network."""
    folder = Path(os.path.expanduser(path))
    if folder.is_absolute() or os.path.exists(folder):
        return folder
    try:
        cached = huggingface_hub.try_to_load_from_cache(path, _CONFIG)
    except (OSError, ValueError):
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def _state(path: Path) -> tuple[int, ...]:
    found = path.stat()
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _open(folder: Path, is_3d: bool) -> Callable[[str], str]:
    """What names the files as they are now, and fails if they have changed by then."""
    config, tensors = (folder / _CONFIG).read_bytes(), Checkpoint([folder / _TENSORS])

    def name(memo_dir: str) -> str:
        digest = tensors.digest(memo_dir)
        if (folder / _CONFIG).read_bytes() != config:
            raise OSError(f"{_CONFIG} changed while it was in use")
        return hashlib.sha256(f"{digest} {is_3d} ".encode() + config).hexdigest()

    return name


@functools.lru_cache(maxsize=4096)
def _recall(folder: Path, is_3d: bool, memo_dir: str, _state: object) -> str:
    return _open(folder, is_3d)(memo_dir)


def _note_load(load_adapter: Any, /, manager: Any, lora_request: LoRARequest) -> Any:
    from vllm.lora.utils import get_adapter_absolute_path

    name = None
    # A subclass may carry its tensors with it.
    if type(lora_request) is LoRARequest:
        try:
            folder = Path(get_adapter_absolute_path(lora_request.lora_path))
            name = _open(folder, lora_request.is_3d_lora_weight)
        except (OSError, ValueError, rewarm.Error):
            pass  # vLLM's own load says what is wrong, if anything is.
    adapter = load_adapter(manager, lora_request)
    for audit in _audits:
        audit._note(lora_request.lora_int_id, name)
    return adapter
