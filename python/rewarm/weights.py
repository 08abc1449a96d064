"""Model weights as PyTorch tensors, loaded through a store's tiers."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable, Generator, Mapping
from typing import TYPE_CHECKING, NamedTuple, cast

from rewarm._native import Model, Store
from rewarm.errors import DeviceError, InvalidArgument

if TYPE_CHECKING:
    import torch

    from rewarm._native import Load

# PyTorch has no type for F6_E2M3 and F6_E3M2.
_TORCH_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_HUGE_PAGE_BYTES = 2 << 20
_MOST_IDLE_BYTES = 256 << 20


@functools.cache
def _torch_dtype(name: str) -> torch.dtype | None:
    import torch

    return getattr(torch, _TORCH_DTYPES.get(name, ""), None)


def _in_torch(
    dtype: str, shape: tuple[int, ...], size_bytes: int
) -> tuple[torch.dtype, tuple[int, ...]]:
    found = _torch_dtype(dtype)
    if found is None or (dtype == "F4" and shape[-1] % 2):
        return cast("torch.dtype", _torch_dtype("U8")), (size_bytes,)
    if dtype == "F4":  # Two values an element.
        return found, (*shape[:-1], shape[-1] // 2)
    return found, shape


class TensorInfo(NamedTuple):
    """A tensor as its file describes it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    size_bytes: int

    def in_torch(self) -> tuple[torch.dtype, tuple[int, ...]]:
        """Its dtype and shape in PyTorch. Where that has no such type, a row of its bytes."""
        return _in_torch(self.dtype, self.shape, self.size_bytes)


class _Allocator:
    """Makes tensors. On the host, faulting in fresh pages costs more than filling them, so large
    tensors lie on huge pages, and take over the memory of those that have been freed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._idle: list[mmap.mmap] = []

    def __call__(self, info: TensorInfo) -> torch.Tensor:
        import torch

        dtype, shape = info.in_torch()
        if self._device.type != "cpu" or info.size_bytes < _HUGE_PAGE_BYTES:
            return torch.empty(shape, dtype=dtype, device=self._device)
        memory = self._take(info.size_bytes)
        view = memoryview(memory)  # The tensor's storage holds it.
        weakref.finalize(view, self._give_back, weakref.ref(self), memory).atexit = False
        return torch.frombuffer(view, dtype=torch.uint8).view(dtype).view(shape)

    def _take(self, size_bytes: int) -> mmap.mmap:
        for memory in self._idle:
            if len(memory) == size_bytes:
                self._idle.remove(memory)
                return memory
        while self._idle and sum(map(len, self._idle)) > _MOST_IDLE_BYTES:
            del self._idle[0]
        memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memory

    @staticmethod
    def _give_back(owner: weakref.ref[_Allocator], memory: mmap.mmap) -> None:
        if (allocator := owner()) is not None and len(memory) <= _MOST_IDLE_BYTES:
            allocator._idle.append(memory)


def _resolve(device: torch.device | str | int) -> torch.device:
    import torch

    try:
        found = torch.device(device)
    except RuntimeError as error:
        raise InvalidArgument(f"device: {error}") from None
    if found.type not in ("cpu", "cuda"):  # PyTorch calls AMD's GPUs `cuda` too.
        raise InvalidArgument(f"weights load to 'cpu' or 'cuda', not to {str(found)!r}")
    if found.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise DeviceError("PyTorch sees no GPU")
    return torch.device("cuda", torch.cuda.current_device() if found.index is None else found.index)


class Weights:
    """The version of a model that its source holds now.

    `source` is a safetensors file, a folder, a Hugging Face model id, or an `s3://`, `gs://` or
    `az://` URL. While this object lives, nothing else evicts the model from the disk tier.
    """

    def __init__(
        self,
        store: Store,
        source: str | os.PathLike[str],
        *,
        revision: str | None = None,
        prefers_consolidated: bool = False,
    ) -> None:
        self._model = Model(
            store, source, revision=revision, prefers_consolidated=prefers_consolidated
        )
        self.traffic: dict[str, int] = {}
        """The `cache_bytes`, `remote_bytes` and `source_bytes` of the last load."""

    @functools.cached_property
    def tensors(self) -> list[TensorInfo]:
        """Every tensor, in the order in which they are loaded."""
        return list(map(TensorInfo._make, self._model.tensors()))

    def stream(
        self,
        device: torch.device | str | int = "cpu",
        *,
        only: Callable[[str], object] | None = None,
        hashes: bool = False,
    ) -> Generator[tuple[str, torch.Tensor]]:
        """Yields each name and a tensor that owns its memory, reading a bounded way ahead.

        Tensors whose names `only` refuses are not read. With `hashes`, `digest` needs no second
        read of files that are read in place.
        """
        if only is not None and not callable(only):
            raise InvalidArgument("only must be a function of a name, such as names.__contains__")
        device = _resolve(device)
        chosen = [at for at, info in enumerate(self.tensors) if only is None or only(info.name)]
        return self._stream(chosen, device, hashes)

    def load_into(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Fills `tensors`, which have the checkpoint's names, dtypes and shapes, on one device."""
        described = self._model.tensors()
        indexes = {name: at for at, (name, *_) in enumerate(described)}
        chosen, devices = {}, set()
        for name, tensor in tensors.items():
            if (at := indexes.get(name)) is None:
                raise InvalidArgument(f"the checkpoint has no tensor {name!r}")
            found, given = _in_torch(*described[at][1:]), (tensor.dtype, tuple(tensor.shape))
            if found != given:
                raise InvalidArgument(f"{name} is {found} in the checkpoint, and {given} here")
            devices.add(tensor.device)
            if len(devices) > 1 or not tensor.is_contiguous():
                raise InvalidArgument("the tensors must be contiguous, and on one device")
            chosen[at] = tensor
        order = sorted(chosen)
        for device in devices:
            with self._begin(order, _resolve(device)) as load:
                for at in order:
                    load.supply(chosen[at], chosen[at].data_ptr(), described[at][3])
                load.wait(len(order))
                self.traffic = load.traffic()

    def digest(self) -> str:
        """A hash of the tensors' names, types and bytes, whatever files hold them."""
        return self._model.digest()

    def _begin(
        self, chosen: list[int], device: torch.device, hashes: bool = False
    ) -> contextlib.closing[Load]:
        return contextlib.closing(self._model.begin(chosen, gpu=device.index, hashes=hashes))

    def _stream(
        self, chosen: list[int], device: torch.device, hashes: bool
    ) -> Generator[tuple[str, torch.Tensor]]:
        allocate, ahead = _Allocator(device), deque["torch.Tensor"]()
        with self._begin(chosen, device, hashes) as load:
            for done, index in enumerate(chosen):
                for later in chosen[done + len(ahead) : load.horizon(done + 1)]:
                    ahead.append(allocate(self.tensors[later]))
                    load.supply(ahead[-1], ahead[-1].data_ptr(), ahead[-1].nbytes)
                load.wait(done + 1)
                if done + 1 == len(chosen):
                    self.traffic = load.traffic()
                yield self.tensors[index].name, ahead.popleft()


def stream_weights(
    store: Store,
    source: str | os.PathLike[str],
    device: torch.device | str | int = "cpu",
    *,
    revision: str | None = None,
    only: Callable[[str], object] | None = None,
) -> Generator[tuple[str, torch.Tensor]]:
    """What `Store.stream_weights` does."""
    return Weights(store, source, revision=revision).stream(device, only=only)
