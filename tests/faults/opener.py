"""A process that confines itself and uses a store, as the test that started it tells it to."""

import contextlib
import ctypes
import functools
import json
import os
import resource
import select
import subprocess
import sys
import time

import chains

import rewarm

# Longer than every deadline of the engine, so only a hang reaches it.
PATIENCE_SECONDS = 120


def plain(value):
    return list(value) if isinstance(value, range) else str(value)


class Opener:
    """The test's end. Each method of `Child` can be called on it."""

    def __init__(self, *launcher):
        command = [*launcher, sys.executable, "-B", __file__]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def call(self, name, *arguments, **options):
        line = json.dumps([name, arguments, options], default=plain)
        self.process.stdin.write(line.encode() + b"\n")
        self.process.stdin.flush()
        assert select.select([self.process.stdout], [], [], PATIENCE_SECONDS)[0], "the call hangs"
        line = self.process.stdout.readline()
        assert line, f"the process ended with {self.process.wait()}"
        error, value = json.loads(line)
        if error:
            raise getattr(rewarm, error)(value)
        return value

    def __getattr__(self, name):
        return functools.partial(self.call, name)

    def kill(self):
        self.process.kill()
        self.process.communicate()


class Child:
    def open(self, directory, **settings):
        self.store = rewarm.Store(directory, **settings)
        self.kv = self.store.namespace("model")

    def put(self, numbers):
        for number in numbers:
            self.kv.put(*chains.chain(number))

    def save(self, numbers):
        self.put(numbers)
        self.store.flush()

    def start_puts(self, numbers):
        self.puts = [self.kv.start_put(*chains.chain(number)) for number in numbers]

    def finish_puts(self):
        accepted = all(all(put.wait()) for put in self.puts)
        self.store.flush()
        return accepted

    def read(self, numbers):
        """The share of the blocks that hit. A wrong byte ends the process."""
        hits = [hit for number in numbers for hit in chains.read(self.kv, number)]
        return sum(hits) / len(hits)

    def listed(self, numbers):
        """The share of the blocks that a lookup finds."""
        tiers = [tier for number in numbers for tier in self.kv.locate(chains.chain(number)[0])]
        return sum(tier is not None for tier in tiers) / len(tiers)

    def put_block(self, number):
        self.kv.put([b"%d" % number], [bytes([number]) * 100])

    def get_blocks(self, numbers):
        """Which of these single blocks one call gets, exactly."""
        out = [bytearray(100) for _ in numbers]
        hits = self.kv.get([b"%d" % number for number in numbers], out)
        return [
            hit and got == bytes([n]) * 100 for hit, got, n in zip(hits, out, numbers, strict=True)
        ]

    def get_and_keep(self, number):
        """Which keys hit. The buffers are then zeroed, for `kept_are_untouched`."""
        keys, values = chains.chain(number)
        self.kept = [bytearray(len(value)) for value in values]
        hits = self.kv.get(keys, self.kept)
        for buffer in self.kept:
            buffer[:] = bytes(len(buffer))
        return hits

    def kept_are_untouched(self):
        return all(buffer == bytes(len(buffer)) for buffer in self.kept)

    def load(self, source):
        """The bytes of a checkpoint's one tensor, and its digest."""
        model = rewarm._native.Model(self.store, source)
        out = (ctypes.c_uint8 * model.tensors()[0][3])()
        with contextlib.closing(model.begin([0], gpu=None, hashes=True)) as load:
            load.supply(out, ctypes.addressof(out), len(out))
            load.wait(1)
        return list(out), model.digest()

    def stats(self):
        return self.store.stats()

    def close(self):
        self.store.close()

    def now(self):
        return time.time()

    def become(self, user):
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
        os.environ["HOME"] = "/nonexistent"
        os.environ.pop("XDG_CACHE_HOME", None)

    def limit(self, name, value):
        kind = getattr(resource, f"RLIMIT_{name}")
        hard = resource.getrlimit(kind)[1]
        value = value if hard == resource.RLIM_INFINITY else min(value, hard)
        resource.setrlimit(kind, (value, hard))

    def use_up_descriptors(self):
        self.spare = []
        with contextlib.suppress(OSError):
            while True:
                self.spare.append(os.dup(0))

    def free_descriptors(self):
        for descriptor in self.spare:
            os.close(descriptor)

    def refuse(self, calls, errno):
        """Makes system calls fail, as a container's seccomp profile does."""
        seccomp, allow, fail = ctypes.CDLL("libseccomp.so.2"), 0x7FFF0000, 0x50000 | errno
        seccomp.seccomp_init.restype = ctypes.c_void_p
        rules = ctypes.c_void_p(seccomp.seccomp_init(allow))
        for call in calls:
            number = seccomp.seccomp_syscall_resolve_name(call.encode())
            assert seccomp.seccomp_rule_add(rules, fail, number, 0) == 0
        assert seccomp.seccomp_load(rules) == 0

    def rings(self):
        """How many io_uring instances it holds."""
        links = []
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(FileNotFoundError):
                links.append(os.readlink(f"/proc/self/fd/{name}"))
        return sum("io_uring" in link for link in links)


if __name__ == "__main__":
    child = Child()
    for line in sys.stdin:
        name, arguments, options = json.loads(line)
        try:
            outcome = None, getattr(child, name)(*arguments, **options)
        except rewarm.Error as error:
            outcome = type(error).__name__, str(error)
        print(json.dumps(outcome), flush=True)
