"""Finds the vendors' headers and compilers, and builds the test driver."""

import fcntl
import functools
import hashlib
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KERNELS = ROOT / "engine" / "kernels"
DRIVER = Path(__file__).resolve().parent / "driver"
# Each vendor's warp size in the test driver, and the libraries that it stands in for.
WARPS = {"cuda": 32, "hip": 64}
LIBRARIES = {
    "cuda": ["libcuda.so.1", "libcufile.so.0"],
    "hip": ["libamdhip64.so", "libhiprtc.so", "libhipfile.so"],
}


class Missing(Exception):
    """A package that vLLM's install brings is absent."""


def packaged(package, pattern):
    spec = importlib.util.find_spec(package)
    folders = spec.submodule_search_locations if spec else []
    for folder in folders:
        for path in sorted(Path(folder).glob(pattern)):
            return path
    raise Missing(f"the Python package {package} with {pattern} is not installed")


def header_flags(vendor):
    if vendor == "cuda":
        return ["-isystem", packaged("nvidia", "*/include/cufile.h").parent]
    return [
        "-isystem",
        packaged("triton", "backends/amd/include"),
        "-D__HIP_PLATFORM_AMD__",
    ]


@functools.cache
def build_driver(vendor):
    """The folder that holds the test driver under the vendor's library names."""
    flags = ["-std=c++17", "-O2", "-fno-strict-aliasing", "-shared", "-fPIC", "-pthread"]
    flags += ["-Wall", "-Werror", "-Wno-unknown-pragmas", "-Wno-parentheses", "-Wl,-Bsymbolic"]
    flags += [f"-DWARP={WARPS[vendor]}", f"-I{KERNELS}", *header_flags(vendor)]
    digest = hashlib.sha256(repr(flags).encode())
    for source in sorted([*DRIVER.iterdir(), *KERNELS.glob("*.cu*")]):
        digest.update(source.read_bytes())
    folder = ROOT / "target" / "test-driver" / f"{vendor}-{digest.hexdigest()[:16]}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Tests that run side by side may both need it.
        if not folder.exists():
            building = Path(tempfile.mkdtemp(dir=folder.parent))
            library, *aliases = LIBRARIES[vendor]
            sources = sorted(DRIVER.glob("*.cpp"))
            subprocess.run(["c++", *flags, *sources, "-o", building / library], check=True)
            for alias in aliases:
                (building / alias).symlink_to(library)
            building.rename(folder)
    return folder


def driver_environment(vendor, settings=""):
    """An environment in which a process finds the test driver, and no real GPU."""
    return os.environ | {
        "LD_LIBRARY_PATH": str(build_driver(vendor)),
        "TEST_DRIVER": settings,
        "CUFILE_ENV_PATH_JSON": os.devnull,
        "CUDA_VISIBLE_DEVICES": "",
        "HIP_VISIBLE_DEVICES": "-1",
    }
