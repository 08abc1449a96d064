"""rewarm through Rust, Python, C and the command. A call that is measured returns its seconds."""

import ctypes
import json
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

import rewarm

from .work import Bytes, Work, address, timed

FFI = Path(__file__).resolve().parents[2] / "ffi"


class Settings(NamedTuple):
    dir: Path
    dram: int = 0
    disk: int = 0
    dtype: str = "bytes"


class Model(NamedTuple):
    """A checkpoint, the memory that it is loaded into, and PyTorch's views of that."""

    file: Path
    out: Bytes
    tensors: Mapping[str, Any]


class Client(Protocol):
    def put(self, work: Work) -> float: ...
    def get(self, work: Work) -> float: ...
    def prefix(self, work: Work) -> float: ...
    def load(self, model: Model) -> float: ...
    def flush(self) -> float: ...
    def close(self) -> None: ...


Opener = Callable[[Settings], Client]


class PythonClient:
    def __init__(self, settings: Settings) -> None:
        self._store = rewarm.Store(settings.dir, dram=settings.dram, disk=settings.disk)
        self._kv = self._store.namespace("bench", settings.dtype)

    def _blocks(self, work: Work) -> list[Any]:
        """Each call's blocks: rows of an array, or a table of fragments."""
        if work.fragments == 1:
            return [work.memory.reshape(work.count, -1)[call] for call in work.calls()]
        size = work.block_bytes // work.fragments
        places = np.arange(work.count * work.fragments).reshape(work.fragments, -1).T
        tables = (work.memory.ctypes.data + places[call].ravel() * size for call in work.calls())
        return [rewarm.Fragments(table, np.full_like(table, size)) for table in tables]

    def put(self, work: Work) -> float:
        calls = map(self._kv.put, work.key_lists(), self._blocks(work))
        return timed(lambda: list(calls))

    def get(self, work: Work) -> float:
        calls = map(self._kv.get, work.key_lists(), self._blocks(work))
        return timed(lambda: _require(all(map(all, calls)), "a block missed"))

    def prefix(self, work: Work) -> float:
        calls = map(self._kv.prefix, work.key_lists())
        return timed(lambda: _require(sum(calls) == work.count, "a key is absent"))

    def load(self, model: Model) -> float:
        return timed(lambda: rewarm.Weights(self._store, model.file).load_into(model.tensors))

    def flush(self) -> float:
        return timed(self._store.flush)

    def close(self) -> None:
        self._store.close()


class PythonListsClient(PythonClient):
    """Gives each block as a list of buffers."""

    def _blocks(self, work: Work) -> list[Any]:
        layers = work.memory.reshape(work.fragments, work.count, -1)
        return [[list(block) for block in layers.swapaxes(0, 1)[call]] for call in work.calls()]


class NativeClient:
    """A side in `ffi/benches`. Its loop over the calls runs there, with no Python in it."""

    def __init__(self, library: ctypes.CDLL, settings: Settings) -> None:
        self._library, self._side = library, ctypes.c_void_p()
        self._call("open", *(str(it).encode() for it in settings), ctypes.byref(self._side))

    def _call(self, name: str, *arguments: object) -> float:
        function = getattr(self._library, f"side_{name}")
        function.restype = ctypes.c_char_p
        return timed(lambda: _require((failure := function(*arguments)) is None, failure))

    def put(self, work: Work) -> float:
        return self._call("transfer", self._side, work.as_struct(), True)

    def get(self, work: Work) -> float:
        return self._call("transfer", self._side, work.as_struct(), False)

    def prefix(self, work: Work) -> float:
        return self._call("prefix", self._side, work.as_struct())

    def load(self, model: Model) -> float:
        return self._call("load", self._side, bytes(model.file), address(model.out))

    def flush(self) -> float:
        return self._call("flush", self._side)

    def close(self) -> None:
        self._call("close", self._side)


def _require(holds: bool, failure: object) -> None:
    if not holds:
        raise RuntimeError(failure)


def build_c_side(built: Path, scratch: Path) -> ctypes.CDLL:
    (library := scratch / "librewarm.so.0").symlink_to(built / "librewarm.so")
    flags = ["-O2", "-shared", "-fPIC", f"-I{FFI / 'include'}", f"-Wl,-rpath,{scratch}"]
    side = scratch / "c_side.so"
    subprocess.run(["cc", FFI / "benches/c_side.c", library, *flags, "-o", side], check=True)
    return ctypes.CDLL(side)


def openers(built: Path, c_side: ctypes.CDLL) -> dict[str, Opener]:
    rust_side = ctypes.CDLL(built / "examples/librust_side.so")
    return {
        "Rust": partial(NativeClient, rust_side),
        "Python": PythonClient,
        "C": partial(NativeClient, c_side),
    }


def command(settings: Settings, *words: object) -> Any:
    """Runs the command as pip installs it, and returns its report."""
    flags = [f"--dir={settings.dir}", f"--dram={settings.dram}", f"--disk={settings.disk}"]
    line = [sys.executable, "-m", "rewarm", *map(str, words), *flags, "--json"]
    return json.loads(subprocess.check_output(line))
