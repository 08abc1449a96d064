"""Mounts and cgroups that only a test's own processes see."""

import contextlib
import errno
import fcntl
import os
import shutil
import struct
import subprocess
import uuid
from pathlib import Path

import pytest
from waiting import until

FIFREEZE, FITHAW, FS_IOC_SHUTDOWN = 0xC0045877, 0xC0045878, 0x8004587D
WITHOUT_FLUSHING_THE_JOURNAL = 2


def need(*command):
    """Skips the test unless `command` works."""
    if shutil.which(command[0]) is None:
        pytest.skip(f"{command[0]} is not installed")
    ran = subprocess.run(command, capture_output=True, text=True)
    if ran.returncode:
        pytest.skip(f"this user may not run {command[0]} so: {ran.stderr.strip()}")


class Mounts:
    """A mount namespace. Its mounts vanish with the last process in it."""

    def __init__(self):
        need("unshare", "--mount", "true")
        hold = ["unshare", "--mount", "--propagation=private", "sh", "-c", "echo; read _"]
        self.holder = subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.holder.stdout.readline()
        self.launcher = ["nsenter", f"--target={self.holder.pid}", "--mount", f"--wd={Path.cwd()}"]

    def run(self, *command):
        subprocess.run([*self.launcher, *command], check=True)

    def outside(self, path):
        """The way to `path` from the test's own process."""
        return Path(f"/proc/{self.holder.pid}/root{path}")

    def close(self):
        self.holder.communicate()


class Disk:
    """An ext4 file system on a loop device."""

    def __init__(self, mounts, image, path, size_bytes):
        self.mounts, self.image, self.path, self.store = mounts, image, path, path / "store"
        need("mkfs.ext4", "-q", "-b4096", "-m0", image, f"{size_bytes >> 10}k")
        self.mount()

    def mount(self):
        need(*self.mounts.launcher, "mount", "-o", "loop,errors=remount-ro", self.image, self.path)
        self.root = self.mounts.outside(self.path)
        device = self.root.stat().st_dev
        assert device != self.path.stat().st_dev, "what follows must never reach a real disk"
        self.device = f"{os.major(device)}:{os.minor(device)}"

    def remount(self):
        # The kernel closes the files of a killed process's io_uring a moment later.
        unmount = [*self.mounts.launcher, "umount", self.path]
        until(lambda: subprocess.run(unmount, capture_output=True).returncode == 0)
        self.mount()

    def free_bytes(self):
        return shutil.disk_usage(self.root).free

    def fill(self):
        """Another program takes the free space, to the last block."""
        with open(self.root / "filler", "ab", buffering=0) as filler:
            size, step = filler.tell(), 1 << 24
            while step >= 4096:
                try:
                    os.posix_fallocate(filler.fileno(), size, step)
                    size += step
                except OSError as error:
                    assert error.errno == errno.ENOSPC
                    step //= 2

    def unfill(self):
        (self.root / "filler").unlink()

    def control(self, request, argument=0):
        descriptor = os.open(self.root, os.O_RDONLY)
        try:
            fcntl.ioctl(descriptor, request, struct.pack("I", argument))
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def frozen(self):
        """Every write hangs in the kernel, and no signal ends it."""
        self.control(FIFREEZE)
        try:
            yield
        finally:
            self.control(FITHAW)

    def cut_power(self):
        """All I/O fails with EIO from now on, and what was not synced is lost."""
        self.control(FS_IOC_SHUTDOWN, WITHOUT_FLUSHING_THE_JOURNAL)

    def go_read_only(self):
        """ext4 meets an error, and stops writing under the files that are open."""
        name = Path(f"/sys/dev/block/{self.device}").resolve().name
        (self.root / "probe").write_text("readable")
        try:
            Path(f"/sys/fs/ext4/{name}/trigger_fs_error").write_text("a test")
            (self.root / "probe").read_text()
        except OSError as error:
            pytest.skip(f"this kernel cannot make ext4 read-only under its writers: {error}")


class Cgroup:
    """A group below the test's own, in either version of cgroups."""

    def __init__(self, old_controller, new_controller):
        lines = Path("/proc/self/cgroup").read_text().splitlines()
        own = dict(line.split(":", 2)[1:] for line in lines)
        self.is_old = old_controller in own
        parent = f"{old_controller}{own[old_controller]}" if self.is_old else f".{own.get('')}"
        self.path = Path("/sys/fs/cgroup", parent, f"rewarm-test-{uuid.uuid4()}")
        try:
            self.path.mkdir()
        except OSError as error:
            pytest.skip(f"this user may not make a cgroup: {error}")
        if not self.is_old and not (self.path / f"{new_controller}.max").exists():
            self.close()
            pytest.skip(f"the {new_controller} controller is not delegated to this cgroup")
        self.launcher = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', self.path / "cgroup.procs"]

    def set(self, old, new):
        name, value = old if self.is_old else new
        (self.path / name).write_text(value)

    def close(self):
        self.path.rmdir()
