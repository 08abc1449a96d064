"""Makes a request's block hashes name its content, where vLLM's own do not.

The request's own hashes change, and not only the store's keys. Otherwise vLLM would find a replaced
adapter's blocks in its memory, and offer them to the store as the new adapter's.
"""

import dataclasses
from collections.abc import Sequence

from vllm.v1.request import Request


def describe_embeddings(request: Request) -> str:
    """What vLLM leaves out of the hash of prompt embeddings, whose positions it gives token 0."""
    mask = request.prompt_is_token_ids or ()
    zeros = [at for at, is_token in enumerate(mask) if is_token and request.all_token_ids[at] == 0]
    return f"{request.prompt_embeds.dtype} {zeros}"


def rehash(request: Request, salt: str, media_digests: Sequence[str]) -> None:
    """Mixes in `salt` from the first block on, and each item's digest from its own block on."""
    hash_blocks = request._block_hasher
    # A tuple, which no client's salt can equal.
    cache_salt = (request.cache_salt, salt) if salt else request.cache_salt
    features = [
        dataclasses.replace(feature, identifier=f"rewarm:{digest}", data=None)
        for feature, digest in zip(request.mm_features, media_digests, strict=True)
    ]

    def hash_by_content(request: Request) -> list[bytes]:
        given = request.cache_salt, request.mm_features
        request.cache_salt, request.mm_features = cache_salt, features
        try:
            hashes: list[bytes] = hash_blocks(request)
            return hashes
        finally:
            request.cache_salt, request.mm_features = given

    request._block_hasher = hash_by_content
    request.block_hashes.clear()
    request.update_block_hashes()
