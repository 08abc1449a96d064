"""Where a worker's weights came from, and whether they have changed since.

vLLM tells a connector neither, so this wraps the methods that load and change weights. The wrappers
only take notes: each calls vLLM's method with the same arguments.
"""

import contextlib
import functools
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

import rewarm
from rewarm._native import Checkpoint
from rewarm.vllm import hooks
from rewarm.vllm.config.nesting import own_config
from rewarm.vllm.identity.bypass import Bypass

_WEIGHT_WRITERS = (
    "reload_weights",
    "reset_weights",
    "start_draft_weight_update",
    "start_weight_update",
    "update_weights",
)
# These may change more than a reload puts right.
_MODEL_WRITERS = ("apply_model", "update_config")
_FOREIGN_CALL = "collective_rpc"
_SPECULATION_WITHOUT_WEIGHTS = ("ngram", "ngram_gpu", "suffix")


class _Reading:
    """One pass of a loader over a model's files."""

    def __init__(self, model_config: ModelConfig) -> None:
        self.model_config = model_config
        self.model_class: type | None = None
        self.tensor_names: set[str] = set()
        self.digests: list[Callable[[str], str]] = []
        """For each checkpoint that was read, what names it, given a directory for memos."""
        self.obstacle: str | None = None

    def will_read(self, paths: Sequence[str]) -> None:
        """Notes the state of files that the loader is about to read."""
        try:
            self.digests.append(Checkpoint(paths).digest)
        except rewarm.Error as error:
            self.obstacle = str(error)

    def digest(self, memo_dir: str) -> str:
        """Names what was read, or raises `Bypass`. Closes the files, so it works once."""
        digests, self.digests = self.digests, []
        if self.obstacle is not None:
            raise Bypass(f"the weights have no digest: {self.obstacle}")
        if not digests:
            raise Bypass("the weights were not read from files")
        try:
            return "+".join(digest(memo_dir) for digest in digests)
        except rewarm.Error as error:
            raise Bypass(f"the weights have no digest: {error}") from error


class WeightLoad:
    """The weights that a worker holds: its model's, then those of any drafter."""

    def __init__(self, readings: list[_Reading]) -> None:
        self.model_classes = [it.model_class for it in readings if it.model_class is not None]
        self.change: str | None = None
        """What has altered the weights since the scheduler last agreed on them."""
        self.ticket: str | None = None
        """Stands for a reload from files, for as long as nothing has followed it."""
        self._readings = readings
        self._tensor_names = readings[0].tensor_names
        self._can_recover = len(readings) == 1

    def digest(self, memo_dir: str) -> str:
        """Names what was last loaded, or raises `Bypass`. It works once a load."""
        return "+".join(reading.digest(memo_dir) for reading in self._readings)

    def _note_change(self, method: str) -> None:
        if self._can_recover or self.change is None:
            self.change = f"{method}() may have changed the weights"
        self._can_recover &= method not in (*_MODEL_WRITERS, _FOREIGN_CALL)
        self.ticket = None

    def _note_reload(self, reading: _Reading) -> None:
        if reading.model_config is not self._readings[0].model_config:
            return
        if not self._tensor_names or not self._tensor_names <= reading.tensor_names:
            self.change = "a reload replaced only some of the weights"
        elif self._can_recover:
            self._readings, self.ticket = [reading], uuid.uuid4().hex


_unclaimed: list[_Reading] = []
_claimed: weakref.WeakSet[WeightLoad] = weakref.WeakSet()
_under_way: ContextVar[_Reading | None] = ContextVar("rewarm_reading", default=None)
# A subclass may change the tensors that it reads.
_trusted: set[type] = {DefaultModelLoader}


def trust(loader: type) -> None:
    """Vouches that `loader` passes on the tensors of its files as they are."""
    _trusted.add(loader)


def note_weights(digest: Callable[[], str]) -> bool:
    """Notes weights that are about to be read, and says whether `digest` will be asked for."""
    if (reading := _under_way.get()) is not None:
        reading.digests.append(lambda _memo_dir: digest())
    return reading is not None


@contextlib.contextmanager
def _noting(loader: BaseModelLoader, model_config: ModelConfig) -> Iterator[_Reading]:
    reading = _Reading(model_config)
    if type(loader) not in _trusted:
        reading.obstacle = f"they come from --load-format {loader.load_config.load_format}"
    token = _under_way.set(None if reading.obstacle else reading)
    try:
        yield reading
    finally:
        _under_way.reset(token)


def observe_loads() -> None:
    """Notes each load that this process makes from now on for an engine that uses rewarm."""
    hooks.around(BaseModelLoader, "load_model", _note_load)
    hooks.around(BaseModelLoader, "reload_model", _note_reload)
    hooks.around(DefaultModelLoader, "_prepare_weights", _note_files)
    hooks.around(DefaultModelLoader, "get_all_weights", _note_names)


def _note_load(
    load: Any, /, loader: Any, vllm_config: VllmConfig, model_config: Any, *args: Any, **kw: Any
) -> Any:
    if own_config(vllm_config.kv_transfer_config) is None:
        return load(loader, vllm_config, model_config, *args, **kw)
    with _noting(loader, model_config) as reading:
        model = load(loader, vllm_config, model_config, *args, **kw)
    reading.model_class = type(model)
    _unclaimed.append(reading)
    return model


def _note_reload(
    reload: Any, /, loader: Any, vllm_config: VllmConfig, model_config: Any, *args: Any, **kw: Any
) -> None:
    if not _claimed or not kw.get("is_checkpoint_format", True):
        reload(loader, vllm_config, model_config, *args, **kw)
        return
    with _noting(loader, model_config) as reading:
        reload(loader, vllm_config, model_config, *args, **kw)
    for load in _claimed:
        load._note_reload(reading)


def _note_files(prepare_weights: Any, /, *args: Any, **kw: Any) -> Any:
    prepared = prepare_weights(*args, **kw)
    if (reading := _under_way.get()) is not None:
        reading.will_read(prepared[1])
    return prepared


def _note_names(get_all_weights: Any, /, *args: Any, **kw: Any) -> Iterator[Any]:
    reading = _under_way.get()
    for named in get_all_weights(*args, **kw):
        if reading is not None:
            reading.tensor_names.add(named[0])
        yield named


def claim_load(config: VllmConfig) -> WeightLoad:
    """The weights of this engine's model, watched for changes from now on. Raises `Bypass`."""
    readings = _unclaimed.copy()
    _unclaimed.clear()
    while readings and readings[0].model_config is not config.model_config:
        del readings[0]
    if not readings:
        load_format = config.load_config.load_format
        raise Bypass(f"the weights have no digest: their load ({load_format}) was not seen")
    speculation = config.speculative_config
    if speculation is None or speculation.method in _SPECULATION_WITHOUT_WEIGHTS:
        if len(readings) > 1:
            raise Bypass("the worker loaded more than one model")
    elif len(readings) == 1 and _is_last_stage():
        raise Bypass(f"the drafter of {speculation.method} speculation has no digest")
    load = WeightLoad(readings)
    _watch_worker()
    for model_class in load.model_classes:
        _watch(model_class, "load_weights")  # Trainers call it from worker extensions.
    _claimed.add(load)
    return load


def note_call(worker: Any, name: str | None) -> None:
    """Notes a call of a worker's method, or with no name of a function. Any but vLLM's own can
    write into the model unseen."""
    module = getattr(getattr(worker, name, None), "__module__", "vllm.") if name else ""
    if not module.startswith("vllm."):
        for load in _claimed:
            load._note_change(_FOREIGN_CALL)


def _is_last_stage() -> bool:
    from vllm.distributed import get_pp_group

    return bool(get_pp_group().is_last_rank)


@functools.cache
def _watch_worker() -> None:
    from vllm.v1.worker.gpu_worker import Worker  # The CPU's worker too. Slow outside a worker.

    for name in _WEIGHT_WRITERS + _MODEL_WRITERS:
        _watch(Worker, name)
    _watch(Worker, "sleep", when=lambda level=1: level > 1)
    _watch(Worker, "discard", when=lambda tags: "weights" in tags)


@functools.cache
def _watch(owner: type, name: str, when: Callable[..., bool] | None = None) -> None:
    def note_change(_instance: Any, /, *args: Any, **kw: Any) -> None:
        if when is None or when(*args, **kw):
            for load in _claimed:
                load._note_change(name)

    hooks.before(owner, name, note_change)
