"""Blocks follow what the model is given of an image or an embedding, not what names it."""

import dataclasses
import random

import pytest
import torch
from engines import GREEDY, Engine, stored_blocks
from forked import ForkedEngine
from PIL import Image
from tiny_models import IMAGE_TOKEN, prompt, save_vision_model
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.request import Request

from rewarm.vllm.identity.bypass import Bypass
from rewarm.vllm.identity.hashes import describe_embeddings, rehash
from rewarm.vllm.identity.media import Media

VISION = {"skip_tokenizer_init": False}
TEXT_TOKENS, TOKENS = 128, 640


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("llava"))


def with_image(seed, uuid=None):
    """The image covers parts of the second to the fourth block."""
    image = Image.frombytes("RGB", (64, 64), random.Random(seed).randbytes(64 * 64 * 3))
    tokens = [*prompt(0, 200), IMAGE_TOKEN, *prompt(1, 200)]
    request = {"prompt_token_ids": tokens, "multi_modal_data": {"image": image}}
    return request | ({"multi_modal_uuids": {"image": [uuid]}} if uuid else {})


def test_a_restart_restores_an_image_whatever_names_it(llava, tmp_path, store_dir):
    with ForkedEngine(llava, store_dir, {"access_mode": "write"}, **VISION) as engine:
        _, hit = engine.ask(with_image(0, "cat")), engine.ask(with_image(0, "cat"))
        engine.flush()
    assert hit.cached_tokens == TOKENS
    with ForkedEngine(save_vision_model(tmp_path / "moved"), store_dir, **VISION) as engine:
        assert engine.ask(with_image(0)) == hit
        other = engine.ask(with_image(1, "cat"))
    assert other.cached_tokens == TEXT_TOKENS
    assert other.logprobs != hit.logprobs


@pytest.mark.models
def test_images_that_vllm_names_by_a_counter(llava, store_dir):
    counted = VISION | {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
    with Engine(llava, store_dir, **counted) as engine:
        engine.ask(with_image(0))
    with Engine(llava, store_dir, **counted) as engine:
        assert engine.ask(with_image(1)).cached_tokens == TEXT_TOKENS
        assert engine.ask(with_image(0)).cached_tokens == TOKENS


@pytest.mark.models
def test_a_preprocessor_replaced_under_the_same_path(tmp_path, store_dir):
    for image_mean in (0.5, 0.1):
        model = save_vision_model(tmp_path / "model", image_mean)
        with ForkedEngine(model, store_dir, **VISION) as engine:
            assert engine.ask(with_image(0)).cached_tokens == 0
            engine.flush()
            log = engine.log
    assert "image_mean ([0.1, 0.1, 0.1] here, [0.5, 0.5, 0.5] there)" in log


def test_a_uuid_that_is_reused_while_the_encoder_remembers_it(llava, store_dir, log):
    with Engine(llava, store_dir, mm_processor_cache_gb=0, **VISION) as engine:
        engine.ask(with_image(0, "cat"))
        engine.ask(with_image(1, "cat"))
    assert stored_blocks(store_dir) == TOKENS // 128
    assert "under a name that other content has had" in log.text


def feature(**changes):
    data = MultiModalKwargsItem.dummy()
    plain = MultiModalFeatureSpec(data, "image", "name", PlaceholderRange(0, 4), mm_hash="name")
    return dataclasses.replace(plain, **changes)


def test_media_that_the_scheduler_cannot_read():
    in_shared_memory = MultiModalKwargsItem({"address": MultiModalKwargsItem.dummy()["dummy"]})
    for changes in ({"data": None}, {"is_metadata_only": True}, {"data": in_shared_memory}):
        with pytest.raises(Bypass, match="not shown"):
            Media().digests([feature(**changes)], None)


def test_media_that_cannot_be_hashed():
    odd = feature()
    odd.data["dummy"].data = torch.zeros(1, dtype=torch.float8_e4m3fn)
    with pytest.raises(Bypass, match="cannot be hashed"):
        Media().digests([odd], None)


def test_an_encoder_whose_adapter_is_replaced():
    media, plain, adapted = Media(), feature(), feature(identifier="adapter:name")
    assert media.digests([plain], "old") == media.digests([plain], "new")
    media.digests([adapted], "old")
    with pytest.raises(Bypass, match="other content"):
        media.digests([adapted], "new")


def test_embeddings_that_vllm_hashes_alike_are_told_apart():
    """vLLM cannot run them on a CPU without Triton, so this stops at the keys."""
    init_none_hash(sha256)

    def hashes(dtype, is_token):
        request = Request(
            "id",
            [0] * 40,
            GREEDY,
            None,
            prompt_embeds=torch.zeros(40, 8, dtype=dtype),
            prompt_is_token_ids=[is_token] + [False] * 39,
            block_hasher=get_request_block_hasher(16, sha256),
        )
        theirs = request.block_hashes[-1]
        rehash(request, describe_embeddings(request), [])
        assert request.cache_salt is None
        return theirs, request.block_hashes[-1]

    kinds = [(torch.float16, False), (torch.bfloat16, False), (torch.float16, True)]
    theirs, ours = zip(*(hashes(*kind) for kind in kinds * 2), strict=True)
    assert (len(set(theirs)), len(set(ours))) == (1, 3)
