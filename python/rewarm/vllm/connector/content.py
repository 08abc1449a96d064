"""The connector's hooks for what one request brings: an adapter, media or embeddings."""

import weakref
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
    OffloadingWorkerMetadata,
)
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from rewarm.vllm import hooks
from rewarm.vllm.connector.serving import ServingConnector
from rewarm.vllm.identity.adapters import Audit, Claim, Claims
from rewarm.vllm.identity.bypass import Bypass
from rewarm.vllm.identity.hashes import describe_embeddings, rehash
from rewarm.vllm.identity.media import Media
from rewarm.vllm.identity.namespace import fingerprint
from rewarm.vllm.jobs import Orders, Report
from rewarm.vllm.log import logger


class ContentConnector(ServingConnector):
    """Keys each request's blocks by their content, or keeps the request out of the cache."""

    _media: Media | None = None
    _claims: Claims | None = None
    _audit: Audit | None = None

    # In the scheduler.

    def _start_naming(self, memo_dir: str) -> None:
        self._media = Media()
        self._claimed: weakref.WeakKeyDictionary[Request, Claim] = weakref.WeakKeyDictionary()
        if (lora_config := self._vllm_config.lora_config) is not None:
            from vllm.v1.engine.core import EngineCore

            self._claims, self._lora_settings = Claims(memo_dir), fingerprint(lora_config)
            hooks.after(EngineCore, "add_lora", _note_added)
            hooks.after(EngineCore, "remove_lora", _note_removed)

    def on_new_request(self, request: Request) -> None:
        """Rehashes the request, or excludes it, before anything looks for its blocks."""
        try:
            if self._media is not None:
                self._name(request, self._media)
        except Bypass as reason:
            logger.info_once("rewarm: not caching %s", str(reason))
            self._planner.exclude(request.request_id)
        super().on_new_request(request)

    def _name(self, request: Request, media: Media) -> None:
        claim, salt = None, ""
        try:
            if request.lora_request is not None:
                if self._claims is None:
                    raise Bypass("requests with a LoRA adapter, in an engine without --enable-lora")
                claim = self._claims.make(request.lora_request)
                salt = f"{claim.digest} {self._lora_settings} "
        finally:
            # An excluded request fills the encoder's cache like any other.
            media_digests = media.digests(request.mm_features, claim and claim.digest)
        if request.resumable:
            raise Bypass("requests with streamed input, which may add media later")
        if request.prompt_embeds is not None:
            salt += describe_embeddings(request)
        if salt or media_digests:
            rehash(request, salt, media_digests)
        if claim is not None:
            self._claimed[request] = claim

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Orders:
        """Adds the claims that the workers have to check."""
        orders = Orders(**vars(super().build_connector_meta(scheduler_output)))
        if self._claims is not None and self._claimed:
            by_id = {request.request_id: claim for request, claim in self._claimed.items()}
            computed = by_id.keys() & scheduler_output.num_scheduled_tokens.keys()
            orders.computed_claims = {by_id[request_id] for request_id in computed}
            jobs = (orders.load_jobs | orders.store_jobs).items()
            orders.job_claims = {at: by_id[job.req_id] for at, job in jobs if job.req_id in by_id}
        return orders

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        """Learns which adapters the workers have loaded."""
        report = connector_output.kv_connector_worker_meta
        if isinstance(report, Report) and self._claims is not None:
            self._claims.hear(report.loaded_adapters, report.broken_claims)
        super().update_connector_output(connector_output)

    # In a worker.

    def handle_preemptions(self, kv_connector_metadata: KVConnectorMetadata) -> None:
        """The first call of a step, which may already start some of its jobs."""
        self._refuse_false_claims(kv_connector_metadata)
        super().handle_preemptions(kv_connector_metadata)

    def wait_for_save(self) -> None:
        """Follows the model's step, and precedes the stores of what that computed."""
        if self._audit is not None:
            self._audit.check(self._connector_metadata.computed_claims)
            self._refuse_false_claims(self._connector_metadata, stores_only=True)
        super().wait_for_save()

    def _refuse_false_claims(self, orders: Orders, *, stores_only: bool = False) -> None:
        for job_id, claim in orders.job_claims.items():
            is_load = job_id in orders.load_jobs
            # vLLM submits no store to a rank that only reads, and takes those that it has started.
            is_store = job_id in orders.store_jobs and self.connector_worker._is_store_writer
            is_ahead = is_store or (is_load and not stores_only)
            if is_ahead and not (self._audit and self._audit.allows(claim, is_load=is_load)):
                self._mover.refuse(job_id)

    def build_connector_worker_meta(self) -> Report | None:
        """Tells the scheduler which jobs have ended, and of changes to weights and adapters."""
        meta = super().build_connector_worker_meta()
        loaded, broken = self._audit.take_news() if self._audit else ({}, set())
        if meta is None and not loaded and not broken:
            return None
        return Report(
            **vars(meta or OffloadingWorkerMetadata()),
            weights_change=self._mover.weights_change,
            load_ends=self._mover.take_load_ends(),
            loaded_adapters=loaded,
            broken_claims=broken,
        )


def own_connector(connector: Any) -> Any:
    """The plug-in's connector, which is `connector` or a member of it, or `None`."""
    if isinstance(connector, ContentConnector):
        return connector
    return next(filter(None, map(own_connector, getattr(connector, "sub_connectors", ()))), None)


def _note_added(core: Any, lora_request: LoRARequest) -> None:
    if (connector := own_connector(core.scheduler.get_kv_connector())) and connector._claims:
        connector._claims.expect(lora_request)


def _note_removed(core: Any, lora_id: int) -> None:
    if (connector := own_connector(core.scheduler.get_kv_connector())) and connector._claims:
        connector._claims.forget(lora_id)
