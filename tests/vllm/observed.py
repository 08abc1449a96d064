"""What an operator or a router can see of an engine, and a check that it has leaked nothing."""

import contextlib
import fcntl
import os
import signal

import pytest
from engines import GREEDY
from vllm.v1.kv_offload.base import make_offload_key

import rewarm

BLOCK_TOKENS = 128
BLOCK_BYTES = 256 << 10


def metric(engine, name, **labels):
    """The sum of the series that match, or for a histogram, of their counts."""
    series = [it for it in engine.llm.get_metrics() if it.name == f"vllm:rewarm_{name}"]
    matching = [it for it in series if labels.items() <= it.labels.items()]
    assert matching, (name, labels)
    return sum(it.value if hasattr(it, "value") else it.count for it in matching)


@contextlib.contextmanager
def rises(engine, name, by, **labels):
    before = metric(engine, name, **labels)
    yield
    assert metric(engine, name, **labels) - before == by, (name, labels)


def add(engine, name, tokens, params=GREEDY):
    """Queues a request, and returns the scheduler's record of it."""
    engine.llm.llm_engine.add_request(name, {"prompt_token_ids": tokens}, params)
    return list(engine.core.scheduler.requests.values())[-1]


def keys_of(engine, tokens):
    keys = [make_offload_key(it, 0) for it in add(engine, "hashed", tokens).block_hashes]
    engine.llm.llm_engine.abort_request(["hashed"])
    engine.settle()
    return keys


def namespace_of(engine):
    return engine.connector._planner._ranks[0]


@contextlib.contextmanager
def same_namespace(engine, directory, **settings):
    """The engine's namespace in another store, as another process or host would open it."""
    (listed,) = engine.connector._store.namespaces()
    with rewarm.Store(directory, **settings) as store:
        yield store.namespace(listed["name"], "float32", info=listed["info"])
        store.flush()  # Closing would wait less long for the remote.


@contextlib.contextmanager
def hung(path):
    """While this lasts, opening the file blocks, as on a drive that has stopped answering."""
    handler, file = signal.signal(signal.SIGIO, signal.SIG_IGN), os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError as error:
            pytest.skip(f"this file system gives no lease, so no read can be hung: {error}")
        yield
    finally:
        os.close(file)
        signal.signal(signal.SIGIO, handler)


def assert_nothing_is_held(engine):
    scheduler, planner = engine.core.scheduler, engine.connector._planner
    pool = scheduler.kv_cache_manager.block_pool
    assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1  # One is vLLM's null block.
    assert not scheduler.has_requests()
    assert not (planner._readers or planner._excluded_requests or planner._unsent_requests)
    assert not (planner.restores._attempts or planner.restores._waiting)
    assert not engine.worker_connector._mover._jobs
