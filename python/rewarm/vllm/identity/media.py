"""Names each image, video or sound by the tensors that the model is given.

vLLM's own names will not do beyond one process. They may be a client's UUID, a tag in the file or a
counter, and they cover the model's path but not its preprocessor.
"""

import weakref
from collections import OrderedDict
from typing import Any, NamedTuple

from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.inputs import MultiModalFeatureSpec

from rewarm.vllm.identity.bypass import Bypass

# Far more than vLLM's encoder cache holds.
_REMEMBERED_ITEMS = 1 << 14
_UNSEEN = "requests with media that the scheduler is not shown, as under a `shm` processor cache"
_RENAMED = "requests with media under a name that other content has had"


class _Item(NamedTuple):
    data: weakref.ref[Any] | None
    digest: str
    adapter: str | None
    obstacle: str | None = None


class Media:
    """vLLM keeps an encoder's output by its own name, so that name must stand for one content."""

    def __init__(self) -> None:
        self._items: OrderedDict[str, _Item] = OrderedDict()

    def digests(self, features: list[MultiModalFeatureSpec], adapter: str | None) -> list[str]:
        """Takes note of a request's media, and of its adapter's digest. Raises `Bypass`."""
        items = [self._note(feature, adapter) for feature in features]
        if obstacle := next((item.obstacle for item in items if item.obstacle), None):
            raise Bypass(obstacle)
        return [item.digest for item in items]

    def _note(self, feature: MultiModalFeatureSpec, adapter: str | None) -> _Item:
        # vLLM prefixes the name where an adapter applies to the encoder too.
        adapter = adapter if feature.mm_hash not in (None, feature.identifier) else None
        known = self._items.pop(feature.identifier, None)
        # The processor cache hands out the same object at each turn of a chat.
        if known and (known.obstacle or (known.data and known.data() is feature.data is not None)):
            item = known._replace(adapter=adapter)
        else:
            item = _read(feature, adapter)
        if known and not item.obstacle and (known.digest, known.adapter) != (item.digest, adapter):
            item = item._replace(obstacle=_RENAMED)
        self._items[feature.identifier] = item
        if len(self._items) > _REMEMBERED_ITEMS:
            self._items.popitem(last=False)
        return item


def _read(feature: MultiModalFeatureSpec, adapter: str | None) -> _Item:
    data = feature.data
    if not data or feature.is_metadata_only or "address" in data:
        return _Item(None, "", adapter, _UNSEEN)
    try:
        digest = MultiModalHasher.hash_kwargs(
            "blake3",
            modality=feature.modality,
            tensors=dict(sorted(data.get_data().items())),
            is_embed=feature.mm_position.is_embed,
        )
    except Exception as error:  # Any model's inputs pass through here, on the scheduler's thread.
        return _Item(None, "", adapter, f"requests with media that cannot be hashed: {error!r}")
    return _Item(weakref.ref(data), digest, adapter)
