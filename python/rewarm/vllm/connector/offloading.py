"""The connector that vLLM creates in its scheduler and in each worker."""

import contextlib
import dataclasses
import socket
from collections.abc import Mapping
from typing import Any, cast

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import CanonicalKVCaches
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

import rewarm
from rewarm.vllm import hooks
from rewarm.vllm.config import settings
from rewarm.vllm.connector.content import ContentConnector, own_connector
from rewarm.vllm.connector.idle import IdleConnector
from rewarm.vllm.identity.adapters import Audit
from rewarm.vllm.identity.bypass import Bypass, check_engine, check_model
from rewarm.vllm.identity.namespace import Identity, identify
from rewarm.vllm.identity.provenance import WeightLoad, claim_load, note_call
from rewarm.vllm.jobs import Greeting, Orders, Report
from rewarm.vllm.log import logger
from rewarm.vllm.worker.speed import time_matrix_product


class OffloadingConnector(ContentConnector):
    """vLLM's offloading, into a rewarm store, under a namespace that names the model.

    It keeps its base's name because under any name that vLLM does not know, the server accepts
    prompt tokens from a client's `kv_transfer_params`.
    """

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        """The first call that vLLM makes, while it can still take changes to its configuration."""
        settings.prepare(kv_transfer_config)
        return super().kv_cache_access(kv_transfer_config)

    def __new__(
        cls, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> Any:
        try:
            check_model(vllm_config, kv_cache_config)
        except Bypass as reason:
            if role == KVConnectorRole.SCHEDULER:
                logger.warning("rewarm: serving without the cache: %s", reason)
            return IdleConnector(vllm_config, role, kv_cache_config)
        return super().__new__(cls)

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        assert vllm_config.kv_transfer_config is not None
        settings.prepare(vllm_config.kv_transfer_config)
        super().__init__(vllm_config, role, kv_cache_config)
        self._store: rewarm.Store | None = None
        self._greeting: Greeting | None = None
        self._weights: WeightLoad | None = None
        self._greetings: list[Greeting] = []
        self._awaits_rest = False
        self._tickets: frozenset[str | None] = frozenset()
        self._last_load_tokens = 0

    def shutdown(self) -> None:
        """Ends the jobs, then flushes and closes the store."""
        super().shutdown()
        self._close_store()

    def _open_store(self, **overrides: Any) -> rewarm.Store:
        """Raises `InvalidArgument` at a mistaken setting, and `Bypass` if the store is at fault."""
        try:
            self._store = settings.open_store(self._kv_transfer_config, **overrides)
        except rewarm.InvalidArgument:
            raise
        except rewarm.Error as error:
            raise Bypass(error) from error
        return self._store

    def _close_store(self) -> None:
        store, self._store = self._store, None
        try:
            if store is not None:
                store.close()
        except rewarm.Error as error:
            logger.warning("rewarm: the last blocks may be lost: %s", error)

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        """Identifies this worker's blocks, now that the model and its layout are final."""
        identity: Identity | str
        speed = 0.0
        try:
            self._map_blocks(kv_caches)
            identity = self._start_mover(self._open_store(), kv_caches)
            device = next(iter(kv_caches.values())).device
            speed = time_matrix_product(device, self._vllm_config.model_config.dtype)
        except Bypass as reason:
            identity = str(reason)
            self._close_store()
        self._greeting = Greeting(socket.gethostname(), identity, speed)

    def _map_blocks(self, kv_caches: dict[str, torch.Tensor]) -> None:
        try:
            super().register_kv_caches(kv_caches)
        except NotImplementedError as error:
            self.connector_worker._init_worker(CanonicalKVCaches([], []))
            raise Bypass(str(error) or "vLLM cannot offload this kind of KV cache") from error

    def _start_mover(self, store: rewarm.Store, kv_caches: Mapping[str, torch.Tensor]) -> Identity:
        config = self._vllm_config
        check_engine(config)
        device, *others = {cache.device for cache in kv_caches.values()}
        if others or device.type not in ("cpu", "cuda"):  # PyTorch calls AMD's GPUs `cuda` too.
            raise Bypass(f"the KV cache is on {[device, *others]}, not on one GPU or the CPU")
        try:
            load = claim_load(config)
            digest = load.digest(store.dirs[0])
            identity = identify(
                config, self._kv_cache_config, kv_caches, digest, load.model_classes
            )
            namespace = identity.open(store)
            namespace.warm()
        except Bypass:
            raise
        except Exception as error:  # Any model's configuration passes through here.
            raise Bypass(f"the model could not be identified: {error!r}") from error
        self._weights, self._identity = load, identity
        self._gpu = device.index if device.type == "cuda" else None
        self._mover.start(namespace, load, self._gpu)
        # Of ranks that hold the same bytes, all read and the first writes.
        replicas = self._kv_cache_config.kv_tp_replicas
        self.connector_worker._is_store_writer = config.parallel_config.rank % replicas == 0
        if config.lora_config is not None:
            self._audit = Audit(store.dirs[0])
        return identity

    def get_handshake_metadata(self) -> Greeting | None:
        """Tells the scheduler this worker's namespace: at the start, a wake-up and a reload."""
        weights, greeting = self._weights, self._greeting
        if weights is None or greeting is None or self._store is None or not weights.change:
            return greeting
        if weights.ticket is None:
            return dataclasses.replace(greeting, identity=weights.change)
        if weights.ticket != greeting.ticket:
            identity: Identity | str
            try:
                digest = weights.digest(self._store.dirs[0])
                identity = self._identity.with_weights(digest, self._vllm_config.model_config.model)
                self._next_namespace = identity.open(self._store)
                self._next_namespace.warm()
            except (Bypass, rewarm.Error) as reason:
                identity = str(reason)
            self._greeting = dataclasses.replace(greeting, identity=identity, ticket=weights.ticket)
        return self._greeting

    def handle_preemptions(self, kv_connector_metadata: Orders) -> None:
        """Moves to the namespace of reloaded weights, at the step at which the scheduler has."""
        weights = self._weights
        if weights and weights.ticket and weights.ticket in kv_connector_metadata.tickets:
            self._end_jobs()
            weights.change = None
            self._mover.start(self._next_namespace, weights, self._gpu)
        super().handle_preemptions(kv_connector_metadata)

    def unregister_kv_caches(self) -> None:
        """Ends all jobs before a sleep. One left for the wake-up would store whatever it found."""
        if self._greeting is not None:
            self._end_jobs()

    def _end_jobs(self) -> None:
        # vLLM holds each store back until the next step, for which this stands in.
        self.connector_worker.handle_preemptions(Orders({}, {}))
        self._mover.shutdown()

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], KVConnectorHandshakeMetadata]
    ) -> None:
        """Starts caching if every worker has a namespace, and stops otherwise."""
        greetings = [cast(Greeting, metadata[rank]) for rank in sorted(metadata)]
        if greetings == self._greetings or (self._greetings and self._store is None):
            return
        is_first, self._greetings, self._awaits_rest = not self._greetings, greetings, False
        try:
            self._identities()
            if is_first:
                self._start_naming(self._open_store(hbm=0).dirs[0])
                self._start_caching()
                _observe_engine()
            elif not self._resume():
                self._awaits_rest = True
                raise Bypass("the weights were reloaded under running requests, until none runs")
        except (Bypass, rewarm.Error) as reason:
            self._planner.stop(reason)

    def _identities(self) -> list[Identity]:
        """The namespaces that together hold a block, in the order of their ranks."""
        identities = {}
        for greeting in self._greetings:
            if isinstance(greeting.identity, str):
                raise Bypass(greeting.identity)
            if greeting.host != socket.gethostname():
                raise Bypass(f"the scheduler cannot see the store of a worker on {greeting.host}")
            identities[greeting.identity.name] = greeting.identity
        workers = self._vllm_config.parallel_config.world_size
        if len(self._greetings) != workers:
            raise Bypass(f"only {len(self._greetings)} of {workers} workers greet the scheduler")
        if len(identities) * self._kv_cache_config.kv_tp_replicas != workers:
            raise Bypass("ranks that should hold the same blocks differ in their setup")
        return list(identities.values())

    def _start_caching(self) -> None:
        store, identities = cast(rewarm.Store, self._store), self._identities()
        speed = min(greeting.operations_per_second for greeting in self._greetings)
        self._start_planner(store, [identity.open(store) for identity in identities], speed)
        names = ", ".join(identity.name[:21] for identity in identities)
        logger.info("rewarm: caching KV blocks in %s, under %s", ", ".join(store.dirs), names)
        with contextlib.suppress(rewarm.Error):  # A disk too slow for this may still serve.
            if difference := store.explain_empty(identities[0].name):
                logger.info("rewarm: this namespace is empty on this host, and %s", difference)

    def _resume(self) -> bool:
        """Caches for reloaded weights, if vLLM's own memory can be rid of the old ones' blocks."""
        if self._kv_cache_manager.usage > 0 or not self._kv_cache_manager.reset_prefix_cache():
            return False
        for request_id, status in self.scheduler._req_status.items():
            if not status.finished_signaled:
                self._planner.exclude(request_id)
        self._awaits_rest, self._tickets = False, frozenset(it.ticket for it in self._greetings)
        self._start_caching()
        return True

    def on_new_request(self, request: Request) -> None:
        """Resumes after a reload, at the first request that finds the engine at rest."""
        if self._awaits_rest:
            with self._planner.stopping_at_faults():
                self._resume()
        super().on_new_request(request)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        """Notes how much of a load is the plug-in's own."""
        self._last_load_tokens = num_external_tokens
        super().update_state_after_alloc(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Orders:
        """Tells the workers when caching has resumed."""
        orders = super().build_connector_meta(scheduler_output)
        orders.tickets, self._tickets = self._tickets, frozenset()
        return orders

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        """Stops caching once a worker reports that the weights have changed."""
        report = connector_output.kv_connector_worker_meta
        if isinstance(report, Report) and report.weights_change and not self._awaits_rest:
            self._planner.stop(report.weights_change)
        super().update_connector_output(connector_output)


def _observe_engine() -> None:
    from vllm.v1.engine.core import EngineCore

    hooks.before(EngineCore, "collective_rpc", _announce_call)
    hooks.after(EngineCore, "collective_rpc", _greet_after_reload)
    hooks.after(MultiConnector, "update_state_after_alloc", _note_foreign_load)


def _announce_call(
    core: Any, method: object, timeout: float | None = None, *_: Any, **__: Any
) -> None:
    # An engine makes calls of its own before it has a scheduler.
    if hasattr(core, "scheduler") and own_connector(core.scheduler.get_kv_connector()):
        name = method if isinstance(method, str) else None
        core.model_executor.collective_rpc(note_call, timeout, args=(name,))


def _greet_after_reload(core: Any, method: object, *_: Any, **__: Any) -> None:
    if method == "reload_weights" and own_connector(core.scheduler.get_kv_connector()):
        core._set_kv_connector_handshake_metadata()


def _note_foreign_load(outer: Any, request: Request, blocks: Any, num_external_tokens: int) -> None:
    """Such blocks enter vLLM's own cache, where nothing tells them from those computed here."""
    connector = own_connector(outer)
    if connector and num_external_tokens > connector._last_load_tokens:
        connector._planner.stores = False
        logger.info_once(
            "rewarm: only loading from now on: another connector has supplied blocks, and nothing "
            "says which weights computed them"
        )
