import os
from collections.abc import Callable, Generator, Mapping, Sequence
from datetime import timedelta
from types import TracebackType
from typing import Any, Self, TypeAlias, final

import torch

_Path: TypeAlias = str | os.PathLike[str]
_Size: TypeAlias = int | str
_Keys: TypeAlias = Sequence[bytes]
# An array with one row a key, a list with a buffer or a list of buffers a key, or `Fragments`.
_Blocks: TypeAlias = Any

__all__ = [
    "SETTINGS",
    "Advisor",
    "Checkpoint",
    "Fragments",
    "Load",
    "Model",
    "Namespace",
    "Restore",
    "Store",
    "Transfer",
    "Watch",
    "__version__",
    "fault_in",
    "prefer_huge_pages",
    "run_command",
]
__version__: str
SETTINGS: tuple[str, ...]
"""The name of every setting that `Store` takes."""

def run_command(arguments: Sequence[str]) -> int:
    """Runs the `rewarm` command, and returns its exit status."""

@final
class Store:
    """An open store. Settings left out come from `REWARM_*` variables, then from defaults."""

    def __new__(
        cls,
        dir: _Path | Sequence[_Path] | None = None,
        *,
        hbm: _Size | None = None,
        dram: _Size | None = None,
        disk: _Size | None = None,
        remote: str | None = None,
        max_age: float | str | timedelta | None = None,
        daily_writes: _Size | None = None,
    ) -> Self: ...
    @property
    def dirs(self) -> list[str]:
        """The directories in use, as absolute paths."""

    def namespace(
        self, name: str, dtype: object = None, *, info: Mapping[str, str] | None = None
    ) -> Namespace:
        """The keys called `name`. `dtype` steers the codec; `rewarm ls` shows `info`."""

    def namespaces(self) -> list[dict[str, Any]]:
        """The `id`, `name`, `info`, `blocks` and `bytes` of each namespace."""

    def explain_empty(self, name: str) -> str | None:
        """If the namespace has no blocks on this host, how it differs from the nearest that has."""

    def load_weights(
        self,
        source: _Path,
        device: torch.device | str | int = "cpu",
        *,
        revision: str | None = None,
        only: Callable[[str], object] | None = None,
    ) -> dict[str, torch.Tensor]:
        """A model's tensors by name, from a file, a folder, a Hugging Face id or an object store.

        Tensors whose names `only` refuses are not read.
        """

    def stream_weights(
        self,
        source: _Path,
        device: torch.device | str | int = "cpu",
        *,
        revision: str | None = None,
        only: Callable[[str], object] | None = None,
    ) -> Generator[tuple[str, torch.Tensor]]:
        """As `load_weights`, but yields each name and tensor, and holds few at a time."""

    def flush(self) -> None:
        """Waits until all that was put is durable on disk, and on the remote if there is one."""

    def stats(self) -> dict[str, Any]:
        """The fill of each tier, and this process's counters."""

    def close(self) -> None:
        """Flushes, and frees the store's threads and memory."""

    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None: ...

@final
class Namespace:
    """One model's blocks.

    `stream` is a CUDA or HIP stream's handle. A transfer of GPU memory follows the work queued on
    that stream before the call, and is over on the GPU too when it is reported. The default is
    PyTorch's current stream if PyTorch is imported, and otherwise the default stream.
    `after` is the chain of keys that comes before `keys`.
    """

    def put(
        self, keys: _Keys, blocks: _Blocks, *, after: _Keys | None = None, stream: int | None = None
    ) -> None:
        """Stores `blocks`, and returns when they may be reused. Waits when the disk is behind."""

    def get(
        self, keys: _Keys, out: _Blocks, *, after: _Keys | None = None, stream: int | None = None
    ) -> list[bool]:
        """Fills `out`, and says which keys hit. A miss leaves its block's bytes unspecified."""

    def start_put(
        self, keys: _Keys, blocks: _Blocks, *, after: _Keys | None = None, stream: int | None = None
    ) -> Transfer:
        """`put` that returns at once. With a DRAM tier, it ends without waiting for the disk."""

    def start_get(
        self, keys: _Keys, out: _Blocks, *, after: _Keys | None = None, stream: int | None = None
    ) -> Transfer:
        """`get` that returns at once."""

    def prefix(self, keys: _Keys) -> int:
        """How many leading keys are present, in any tier. A hint: `get` may still miss.

        With a remote, this waits up to three seconds for its answer.
        """

    def start_lookup(self, keys: _Keys) -> Transfer:
        """Starts asking which keys are present. When it ends, `locate` knows the answer."""

    def locate(self, keys: _Keys) -> list[str | None]:
        """The fastest tier that holds each key (`hbm`, `dram`, `disk` or `remote`), or `None`."""

    def touch(self, keys: _Keys) -> None:
        """Counts a use of the chain `keys`, for eviction, without reading it."""

    def without_uploads(self) -> Namespace:
        """The same blocks, through a handle that sends nothing to the remote."""

    def upload_later(self, keys: _Keys) -> None:
        """Queues the chain `keys` for the remote, if there is one."""

    def warm(self) -> None:
        """Starts moving the most recently used blocks into DRAM, until that is half full."""

    def prefetch(self, keys: _Keys) -> None:
        """Starts moving `keys` into DRAM."""

@final
class Fragments:
    """Blocks given by address, for engines that keep their own tables.

    `addresses` and `sizes` are contiguous arrays of 64-bit integers with one item a fragment, block
    after block. `counts` gives each block's number of fragments; without it, all have the same.
    `gpu` is the GPU's ordinal, or `None` for host memory. The caller keeps the memory alive.
    """

    def __new__(
        cls, addresses: Any, sizes: Any, counts: Any = None, *, gpu: int | None = None
    ) -> Self: ...

@final
class Transfer:
    """A put or get under way. Once it is reported, nothing touches the caller's memory.

    A get that makes no progress for 10 seconds is cut off, and its remaining keys miss. A put
    raises `Timeout` after 60. Dropping a transfer cancels it.
    """

    def done(self) -> bool:
        """Whether `wait` would return at once."""

    def wait(self) -> list[bool]:
        """Waits for the end. For each key: whether it hit, or whether it was accepted."""

    def race(self, recompute_seconds: float, patience_seconds: float) -> None:
        """Cancels a get that has had its patience, and is proving slower than computing."""

    def finish_within(self, patience_seconds: float) -> bool:
        """Waits, but cancels it after this long without progress. Says if it ran to its end."""

    def timing(self) -> tuple[float, float, float]:
        """The seconds that it took, the seconds since its end, and the share of keys it got to.

        Ask after its end, and before `wait`.
        """

@final
class Advisor:
    """Decides between loading and recomputing, for one scheduler.

    A `prefill` is the seconds of a token with no context, and what each token of context adds.
    """

    def __new__(cls, store: Store, *, always_load: bool = False) -> Self: ...
    def begin(
        self,
        strands: Sequence[tuple[Namespace, _Keys, int, int | None]],
        tokens: int,
        prefill: tuple[float, float],
        *,
        reads_remote: bool = True,
    ) -> Restore:
        """Starts looking for a prompt's blocks, and fetching those that are worth it.

        A strand is a chain, the tokens of one of its blocks, and how many of the last blocks the
        model needs, if not all.
        """

    def bytes_per_second(self) -> list[tuple[str, float]]:
        """The stored bytes a second of each tier that has lately been measured."""

@final
class Restore:
    """One request's way to its blocks. Dropping it stops all that it started."""

    def prefetch(self) -> bool:
        """Starts moving its blocks from disk to DRAM. False if there is no room yet."""

    def advise(self, computed: int, prefill: tuple[float, float]) -> int | None:
        """The furthest position to load, or `None` to wait and ask again."""

    def admit(self, loads: bool) -> tuple[float, float] | None:
        """Stops fetching ahead. Returns the arguments of `Transfer.race`, if it is to be raced."""

    def loaded(self, timing: tuple[float, float, float] | None) -> None:
        """Takes note of the load's `Transfer.timing`."""

    def sources(self, namespace: Namespace, keys: _Keys) -> list[str | None]:
        """The tier that each key came from, before any fetching ahead."""

    def passed_over(self) -> tuple[int, str] | None:
        """The stored tokens that were not advised, and the tier that was too slow for them."""

@final
class Watch:
    """The keys that a caller has announced as being in DRAM or on disk."""

    def __new__(cls, namespace: Namespace) -> Self: ...
    def arrivals(self, keys: _Keys) -> tuple[list[tuple[int, str]], bool]:
        """The index and tier of each copy that is new to the watch, and whether all are on disk."""

    def departures(self, most_keys: int) -> list[tuple[bytes, str]]:
        """Checks the next `most_keys` keys, and returns each copy that has left its tier."""

@final
class Checkpoint:
    """A model's safetensors files, as they were when they were opened."""

    def __new__(cls, paths: Sequence[_Path]) -> Self: ...
    def digest(self, memo_dir: _Path) -> str:
        """A hash of the tensors, remembered in `memo_dir`. Fails if a file has changed since."""

@final
class Model:
    """The version of a model that its source held when it was opened."""

    def __new__(
        cls,
        store: Store,
        source: _Path,
        *,
        revision: str | None = None,
        prefers_consolidated: bool = False,
    ) -> Self: ...
    def tensors(self) -> list[tuple[str, str, tuple[int, ...], int]]:
        """The name, dtype, shape and size in bytes of each tensor."""

    def digest(self) -> str:
        """The digest that `Checkpoint` gives, from hashes that loads have noted."""

    def begin(
        self,
        tensors: Sequence[int],
        *,
        gpu: int | None = None,
        stream: int | None = None,
        hashes: bool = False,
    ) -> Load:
        """Starts loading the tensors with these indexes."""

@final
class Load:
    """A load under way. It holds each destination until that is ready."""

    def supply(self, owner: object, address: int, size_bytes: int) -> None:
        """Gives the next tensor its destination."""

    def horizon(self, count: int) -> int:
        """How many tensors need destinations before a wait for the first `count`."""

    def wait(self, count: int) -> None:
        """Waits for the first `count` tensors."""

    def traffic(self) -> dict[str, int]:
        """The bytes that have come from the cache, the remote tier and the source."""

    def close(self) -> None:
        """Stops, and waits until nothing touches the destinations."""

def fault_in(spans: list[tuple[int, int]]) -> None:
    """Faults in writable host memory, which the caller keeps alive and may be filling."""

def prefer_huge_pages(address: int, size_bytes: int) -> None:
    """Asks for huge pages under host memory that weights are about to fill."""
