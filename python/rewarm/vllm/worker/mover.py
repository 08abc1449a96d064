"""A worker's side: moves blocks between vLLM's KV cache and the store, on a CPU or a GPU."""

import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.v1.kv_offload.base import (
    CanonicalKVCaches,
    DevicePointers,
    LoadStoreSpec,
    OffloadingWorker,
    TransferResult,
)
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups

import rewarm
from rewarm.vllm.identity.provenance import WeightLoad
from rewarm.vllm.jobs import LoadEnd, Runs
from rewarm.vllm.log import logger
from rewarm.vllm.metrics import Metrics

# The model waits for a store only when it needs that store's blocks back.
_STORE_PATIENCE_SECONDS = 2.0
# After a store has outlasted that, none is tried for this long.
_STORE_PAUSE_SECONDS = 30.0


class _Part(NamedTuple):
    """A job's transfer for one KV cache group."""

    transfer: rewarm.Transfer
    group_index: int
    first_fragments: NDArray[np.uint64]


@dataclass
class _Job:
    spec: Runs
    is_load: bool
    size_bytes: int
    success: bool = True
    parts: list[_Part] = field(default_factory=list)


class Mover(OffloadingWorker):
    """Accepts every job and reports it once, when nothing touches its blocks any more."""

    def __init__(self, kv_caches: CanonicalKVCaches) -> None:
        self._kv_caches = kv_caches
        self._namespace: rewarm.Namespace | None = None
        self._weights: WeightLoad | None = None
        self._gpu: int | None = None
        self._jobs: dict[int, _Job] = {}
        self._refused_jobs: set[int] = set()
        self._results: list[TransferResult] = []
        self._load_ends: list[LoadEnd] = []
        self._stores_resume_at = 0.0
        self.metrics = Metrics()

    def start(self, namespace: rewarm.Namespace, weights: WeightLoad, gpu: int | None) -> None:
        """Moves the blocks of `namespace` for as long as `weights` stay as they were loaded."""
        self._namespace, self._weights, self._gpu = namespace, weights, gpu

    @property
    def weights_change(self) -> str | None:
        """What has changed the weights, after which every job fails."""
        return self._weights.change if self._weights else None

    def refuse(self, job_id: int) -> None:
        """Fails a job that has yet to be submitted."""
        self._refused_jobs.add(job_id)

    def submit_store(
        self, job_id: int, device_ptrs: DevicePointers, dst_spec: LoadStoreSpec
    ) -> bool:
        """Starts a store."""
        self._submit(job_id, dst_spec, device_ptrs, is_load=False)
        return True

    def submit_load(
        self,
        job_id: int,
        src_spec: LoadStoreSpec,
        device_ptrs: DevicePointers,
        expedited: bool = False,
    ) -> bool:
        """Starts a load."""
        self._submit(job_id, src_spec, device_ptrs, is_load=True)
        return True

    def get_finished(self) -> list[TransferResult]:
        """The jobs that have ended since the last call. It ends the loads that are too slow."""
        for job_id, job in list(self._jobs.items()):
            if job.spec.rival is not None:
                for part in job.parts:
                    part.transfer.race(*job.spec.rival)
            if all(part.transfer.done() for part in job.parts):
                self._settle(job_id)
        results, self._results = self._results, []
        return results

    def take_load_ends(self) -> list[LoadEnd]:
        """How the loads that have ended since the last call went."""
        ends, self._load_ends = self._load_ends, []
        return ends

    def wait(self, job_ids: set[int]) -> None:
        """Waits for these jobs, which the store cuts off if they stall."""
        for job_id in job_ids & self._jobs.keys():
            self._settle(job_id)

    def make_compute_wait(self, job_ids: set[int]) -> None:
        """Keeps the model from overwriting blocks that are being stored, or gives those up."""
        for job in (self._jobs[job_id] for job_id in job_ids & self._jobs.keys()):
            for part in job.parts if not job.is_load else ():
                patience_seconds = 0 if self._are_stores_paused else _STORE_PATIENCE_SECONDS
                if not part.transfer.finish_within(patience_seconds) and patience_seconds:
                    self._stores_resume_at = time.monotonic() + _STORE_PAUSE_SECONDS
                    self.metrics.count("stalls", 1)
                    logger.warning(
                        "rewarm: a store held up the model: none for %d s", _STORE_PAUSE_SECONDS
                    )
        self.wait(job_ids)

    def shutdown(self) -> None:
        """Ends all jobs, since vLLM is about to free their memory."""
        self.wait(set(self._jobs))

    @property
    def _are_stores_paused(self) -> bool:
        return time.monotonic() < self._stores_resume_at

    def _submit(
        self, job_id: int, spec: LoadStoreSpec, pointers: DevicePointers, *, is_load: bool
    ) -> None:
        assert isinstance(spec, Runs)
        job = self._jobs[job_id] = _Job(spec, is_load, int(pointers.sizes.sum()))
        if self._namespace is None or self.weights_change or job_id in self._refused_jobs:
            self._refused_jobs.discard(job_id)
            job.success = False
            return
        if not is_load and self._are_stores_paused:
            return
        namespace = self._namespace if spec.uploads else self._namespace.without_uploads()
        start = namespace.start_get if is_load else namespace.start_put
        # vLLM calls on the stream that computes, so this orders the job after the model's work.
        stream = None if self._gpu is None else torch.cuda.current_stream(self._gpu).cuda_stream
        try:
            for group, run in zip(iter_pointer_groups(pointers, 1), spec.runs, strict=True):
                # vLLM lists a group's fragments layer by layer, and the store block by block.
                shape = (group.n_data_refs, group.group_size)
                span = slice(group.dev_ptr_offset, group.dev_ptr_offset + shape[0] * shape[1])
                addresses = pointers.ptrs[span].reshape(shape)
                sizes = pointers.sizes[span].reshape(shape)
                blocks = rewarm.Fragments(addresses.T.ravel(), sizes.T.ravel(), gpu=self._gpu)
                transfer = start(run.keys, blocks, after=run.after, stream=stream)
                job.parts.append(_Part(transfer, group.group_idx, addresses[0]))
        except (rewarm.Error, ValueError) as error:
            self._fail(job, error)

    def _settle(self, job_id: int) -> None:
        job, timings = self._jobs.pop(job_id), []
        for part in job.parts:
            if not part.transfer.done():
                part.transfer.finish_within(math.inf)
            timings.append(part.transfer.timing())
            try:
                moved = np.array(part.transfer.wait(), dtype=np.bool_)
            except rewarm.Error as error:
                self._fail(job, error)
                moved = np.zeros(len(part.first_fragments), dtype=np.bool_)
            # A store that the cache declines is no fault.
            if job.is_load and not moved.all():
                was_cut = timings[-1][2] < 1
                self._fail(job, "it was too slow" if was_cut else "blocks were evicted or damaged")
                self._erase(part.group_index, part.first_fragments[~moved])
        if job.is_load and self.weights_change:
            job.success = False
        seconds, ago, _ = max(timings, default=(0.0, 0.0, 1.0))
        if job.is_load and timings:
            share = min(share for *_, share in timings)
            end = LoadEnd(job.spec.request_id, seconds, time.monotonic() - ago, share)
            self._load_ends.append(end)
        self.metrics.hasten()
        self._results.append(TransferResult(job_id, job.success, job.size_bytes, seconds))

    def _erase(self, group_index: int, first_fragments: NDArray[np.uint64]) -> None:
        """Zeroes blocks that missed: kernels mask unused slots by multiplying, which keeps NaNs."""
        refs = self._kv_caches.group_data_refs[group_index]
        tensors = [self._kv_caches.tensors[ref.tensor_idx].tensor for ref in refs]
        offsets = first_fragments.astype(np.int64) - tensors[0].data_ptr()
        block_ids = torch.from_numpy(offsets // tensors[0].stride(0)).to(tensors[0].device)
        with torch.inference_mode():
            for tensor, ref in zip(tensors, refs, strict=True):
                tensor[:, : ref.page_size_bytes].index_fill_(0, block_ids, 0)

    @staticmethod
    def _fail(job: _Job, cause: object) -> None:
        job.success = False
        outcome = "a load failed and is recomputed" if job.is_load else "a store failed"
        logger.warning("rewarm: %s: %s", outcome, cause)
