"""A real vLLM engine in this process, where it starts in a few seconds."""

import os
from typing import NamedTuple
from unittest import mock

import preloaded  # noqa: F401
import torch
from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown, get_kv_transfer_group

import rewarm

GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=5, ignore_eos=True)


class Answer(NamedTuple):
    # For each token, the likeliest candidates and their log-probabilities.
    logprobs: list[dict[int, float]]
    cached_tokens: int


def transfer_config(kv_role="kv_both", **settings):
    return KVTransferConfig(
        kv_connector="OffloadingConnector",
        kv_connector_module_path="rewarm.vllm",
        kv_role=kv_role,
        kv_connector_extra_config=settings,
    )


def answer_of(output):
    steps = output.outputs[0].logprobs
    logprobs = [{token: it.logprob for token, it in step.items()} for step in steps]
    return Answer(logprobs, output.num_cached_tokens)


def no_full_collections():
    """vLLM's calls of the garbage collector take most of a small engine's start and end."""
    return mock.patch("gc.collect", lambda *_: 0)


def namespaces(store_dir):
    with rewarm.Store(store_dir, dram=0) as store:
        return store.namespaces()


def stored_blocks(store_dir):
    return sum(namespace["blocks"] for namespace in namespaces(store_dir))


def _flush(worker):
    from rewarm.vllm.connector.content import own_connector

    own_connector(get_kv_transfer_group())._store.flush()


class Engine:
    def __init__(self, model, store_dir, settings=None, **options):
        settings = {"dir": str(store_dir), "dram": "64MiB"} | (settings or {})
        defaults = {
            "skip_tokenizer_init": True,
            "enforce_eager": True,
            "dtype": "float32",
            "max_model_len": 1024,
            "kv_cache_memory_bytes": 32 << 20,
            "gpu_memory_utilization": 0.1,
            "use_tqdm_on_load": False,
            "kv_transfer_config": transfer_config(**settings),
        }
        with mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"), no_full_collections():
            try:
                self.llm = LLM(str(model), **defaults | options)
            except Exception:
                # Or the next engine in this process would be given this one's connector.
                ensure_kv_transfer_shutdown()
                cleanup_dist_env_and_memory()
                raise
        self.core = self.llm.llm_engine.engine_core.engine_core

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with no_full_collections():
            self.llm.llm_engine.engine_core.shutdown()
            del self.llm, self.core
            cleanup_dist_env_and_memory()

    @property
    def worker(self):
        return self.core.model_executor.driver_worker.worker

    @property
    def connector(self):
        return self.core.scheduler.connector

    @property
    def worker_connector(self):
        return get_kv_transfer_group()

    @property
    def kv_caches(self):
        layers = self.worker.vllm_config.compilation_config.static_forward_context.values()
        return [layer.kv_cache for layer in layers]

    def ask(self, prompt, params=GREEDY, **options):
        return self.ask_all([prompt], params, **options)[0]

    def ask_all(self, prompts, params=GREEDY, **options):
        prompts = [it if isinstance(it, dict) else {"prompt_token_ids": it} for it in prompts]
        outputs = self.llm.generate(prompts, params, use_tqdm=False, **options)
        self.settle()
        return [answer_of(output) for output in outputs]

    def hand_over(self, prompt, params):
        """Prefills for another engine, without waiting for that one to take the blocks."""
        (output,) = self.llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
        self.llm.llm_engine.step()
        return output.num_cached_tokens, output.kv_transfer_params

    def settle(self):
        """Steps until vLLM has been told of the end of every job."""
        while self.core.scheduler.has_requests():
            self.llm.llm_engine.step()

    def flush(self):
        """Waits until the workers' blocks would outlive them."""
        self.core.model_executor.collective_rpc(_flush)  # The engine's own would end the caching.

    def forget(self):
        """Empties vLLM's own cache, so that only the store can supply a block."""
        assert self.llm.reset_prefix_cache()
        with torch.inference_mode():
            for cache in self.kv_caches:
                cache.zero_()
