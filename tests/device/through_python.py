"""Scenarios for the public Python interface on the test driver, each in its own process."""

import ctypes
import json
import os
import struct
import sys
import time
from pathlib import Path

import toolchain

import rewarm

sys.path.append(str(toolchain.ROOT / "tools"))
from gpu_check import c_library, conformance
from gpu_check.conformance import Paged, blank, floats, keys


class DriverGpu:
    """The `Gpu` of the conformance checks, straight on the driver."""

    def __init__(self, vendor, ordinal):
        self.library = ctypes.CDLL(toolchain.LIBRARIES[vendor][0])
        self.is_cuda, self.ordinal, self.kept = vendor == "cuda", ordinal, []
        if self.is_cuda:
            self.call(
                "cuCtxPushCurrent_v2", "", self.create("cuDevicePrimaryCtxRetain", "", ordinal)
            )
        else:
            self.call("", "hipSetDevice", ordinal)

    def call(self, cuda, hip, *arguments):
        wide = [ctypes.c_size_t(each) if isinstance(each, int) else each for each in arguments]
        assert self.library[cuda if self.is_cuda else hip](*wide) == 0

    def create(self, cuda, hip, *arguments):
        handle = ctypes.c_size_t()
        self.call(cuda, hip, ctypes.byref(handle), *arguments)
        return handle.value

    def synchronize(self):
        while self.library.test_driver_get(b"queued"):
            time.sleep(0.001)

    def write(self, address, data, stream):
        self.kept.append(data)
        self.call("cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync", address, data, len(data), stream)

    def upload(self, data):
        address = self.create("cuMemAlloc_v2", "hipMalloc", len(data))
        self.write(address, data, 0)
        self.synchronize()
        return address

    def download(self, address, size):
        self.synchronize()
        data = ctypes.create_string_buffer(size)
        self.call("cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync", data, address, size, 0)
        self.synchronize()
        return data.raw

    def overwrite_late(self, address, data):
        stream = self.create("cuStreamCreateWithPriority", "hipStreamCreateWithPriority", 1, 0)
        self.call("cuLaunchHostFunc", "hipLaunchHostFunc", stream, ctypes.CDLL(None).usleep, 80_000)
        self.write(address, data, stream)
        return stream

    def set(self, name, value):
        self.library.test_driver_set(name.encode(), ctypes.c_long(value))

    def calls(self, name):
        return self.library.test_driver_get(f"calls.{name}".encode())


def conforms(gpu, scratch):
    for check in conformance.CHECKS:
        check(gpu, scratch / check.__name__)


def the_c_library_conforms(gpu, scratch):
    built = toolchain.ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
    c_library.check_of(built / "librewarm.so")(gpu, scratch)


def stored_on_disk(gpu, store):
    """Returns a function that restores some values, and checks them."""
    values = [floats("bfloat16", size, size) for size in (10, 70_000, 300_000, 5000)]
    space, names = store.namespace("n", "bfloat16"), keys("k", len(values))
    source = Paged(gpu, values, 8192, 16)
    space.put(names, source.fragments)
    store.flush()

    def restore(meanwhile=lambda: None):
        target = Paged(gpu, blank(values), 8192, 16)
        meanwhile()
        assert all(space.get(names, target.fragments)) and target.read() == source.image

    return restore


def a_driver_error_fails_one_transfer(gpu, scratch):
    with conformance.store_with("disk", scratch) as store:
        restore = stored_on_disk(gpu, store)
        try:
            restore(lambda: gpu.set("fail.launch", 701))
        except rewarm.DeviceError as error:
            assert "LaunchKernel failed" in str(error), error
        else:
            raise AssertionError("the transfer did not fail")
        gpu.set("fail.launch", 0)
        restore()


class GpuBytes:
    """GPU memory, offered through DLPack."""

    def __init__(self, gpu, size):
        self.address = gpu.create("cuMemAlloc_v2", "hipMalloc", size)
        self.device, self.shape = (2 if gpu.is_cuda else 10, gpu.ordinal), ctypes.c_int64(size)
        fields = [self.address, *self.device, 1, 1, 8, 1, ctypes.addressof(self.shape), 0, 0, 0, 0]
        self.tensor = ctypes.create_string_buffer(struct.pack("Q3iBBH5Q", *fields))

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, **_):
        signature = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        capsule = ctypes.PYFUNCTYPE(*signature)(("PyCapsule_New", ctypes.pythonapi))
        return capsule(self.tensor, b"dltensor", None)


def a_shard_is_never_staged_whole(gpu, scratch):
    size, path = 320 << 20, scratch / "model.safetensors"
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(size - 4, os.SEEK_CUR)
        file.write(b"last")
    with conformance.store_with("disk", scratch / "store") as store:
        destination = GpuBytes(gpu, size)
        load = rewarm._native.Model(store, path).begin([0], gpu=gpu.ordinal)
        load.supply(destination, destination.address, size)
        load.wait(1)
        load.close()
    assert gpu.download(destination.address + size - 8, 8) == bytes(4) + b"last"
    # The destination, and at most the lanes and the buffers of direct reads.
    assert 320 <= gpu.library.test_driver_allocated_mib() <= 320 + 204 + 64


def direct_reads(restore, gpu):
    """How many direct reads one restore makes."""
    before = gpu.calls("file_read")
    restore()
    return gpu.calls("file_read") - before


def wait_for_the_probe(restore, gpu, reads):
    deadline = time.monotonic() + 20
    while gpu.calls("file_read") < reads:
        assert time.monotonic() < deadline, "the drive was not probed"
        restore()


def reads_go_straight_to_the_gpu(gpu, scratch):
    with conformance.store_with("disk", scratch) as store:
        restore = stored_on_disk(gpu, store)
        wait_for_the_probe(restore, gpu, reads=4)
        assert direct_reads(restore, gpu) == 1
        # A direct read that fails, or brings wrong bytes, is done again through the host.
        for fault in ("fail.file_read", "misread"):
            gpu.set(fault, 5008)
            assert direct_reads(restore, gpu) == 1
            gpu.set(fault, 0)


def emulated_reads_are_not_used(gpu, scratch):
    gpu.set("emulate", 1)
    with conformance.store_with("disk", scratch) as store:
        restore = stored_on_disk(gpu, store)
        wait_for_the_probe(restore, gpu, reads=3)
        assert [direct_reads(restore, gpu) for _ in range(5)] == [0] * 5


if __name__ == "__main__":
    _, scenario, vendor, ordinal, scratch = sys.argv
    globals()[scenario](DriverGpu(vendor, int(ordinal)), Path(scratch))
