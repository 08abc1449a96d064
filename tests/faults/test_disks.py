"""Real file systems that fill, fail, hang and vanish."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from chains import MIB, allocated
from sandbox import need
from waiting import until

import rewarm

OLD, NEW, LATER = range(30), range(100, 130), range(200, 230)


def saves(opener, numbers):
    """Whether a put and a flush work. A flush reports each earlier loss once."""
    with contextlib.suppress(rewarm.StorageError):
        opener.save(numbers)
        return True
    return False


def test_a_budget_larger_than_the_disk_refuses_writes_and_can_be_lowered(disk, on_disk):
    opener = on_disk(disk="1GiB")
    opener.save(OLD)
    with pytest.raises(rewarm.StorageError, match="No space left"):
        opener.save(range(100, 1000))
    saves(opener, [])
    assert opener.read(OLD) == 1
    assert opener.listed(range(100, 1000)) == opener.read(range(100, 1000)) < 1
    opener.kill()

    disk.fill()
    opener = on_disk(disk=32 * MIB)
    assert allocated(disk.root / "store") <= 32 * MIB
    opener.save(range(1000, 1005))
    assert opener.read(range(1000, 1005)) == 1


@pytest.mark.parametrize("dram", [0, 4 * MIB])
def test_a_disk_that_another_program_fills_serves_reads_and_recovers(disk, on_disk, dram):
    opener = on_disk(dram=dram)
    opener.save(OLD)
    disk.fill()
    with pytest.raises(rewarm.StorageError, match="No space left"):
        opener.save(NEW)
    assert [opener.read(OLD) for _ in range(20)] == [1] * 20
    assert opener.stats()["disk"]["errors"] > 0
    opener.kill()

    disk.fill()
    opener = on_disk(dram=dram)
    assert opener.read(OLD) == 1
    disk.unfill()
    opener.save(NEW)
    assert on_disk().read([*OLD, *NEW]) == 1


def test_with_no_budget_the_store_gives_way_to_another_program(disk, on_disk, monkeypatch):
    monkeypatch.delenv("REWARM_DISK")
    opener = on_disk(disk=None)
    opener.save(range(300))
    fifth = shutil.disk_usage(disk.root).total // 5
    assert allocated(disk.root / "store") > 2 * fifth
    until(lambda: disk.free_bytes() >= fifth * 0.95)
    disk.fill()
    until(lambda: disk.free_bytes() >= fifth * 0.95)
    assert opener.read(range(300)) > 0


@pytest.mark.parametrize("dram", [0, 4 * MIB])
def test_a_disk_that_goes_read_only_serves_reads(disk, on_disk, dram):
    opener = on_disk(dram=dram)
    opener.save(OLD)
    disk.go_read_only()
    with pytest.raises(rewarm.StorageError, match="Read-only"):
        opener.save(NEW)
    assert opener.read(OLD) == 1
    opener.kill()

    restarted = on_disk(dram=dram)
    assert restarted.read(OLD) == 1
    with pytest.raises(rewarm.StorageError, match="Read-only"):
        restarted.save(LATER)


def test_a_read_only_mount_serves_the_store_that_it_has(disk, on_disk):
    opener = on_disk()
    opener.save(OLD)
    opener.close()
    (disk.root / "empty").mkdir()
    disk.mounts.run("mount", "-o", "remount,bind,ro", disk.path)
    with pytest.raises(rewarm.StorageError, match="Read-only"):
        opener.open(disk.path / "empty")
    opener.open(disk.store, dram=4 * MIB, disk=MIB)
    assert opener.read(OLD) == 1
    with pytest.raises(rewarm.StorageError, match="Read-only"):
        opener.save(NEW)


def test_a_dead_disk_gives_misses_and_has_all_that_was_flushed_when_it_returns(disk, on_disk):
    opener = on_disk()
    opener.save(OLD)
    opener.put(NEW)
    disk.cut_power()
    assert opener.read(OLD) == 0
    with pytest.raises(rewarm.StorageError, match="Input/output error"):
        opener.save(LATER)
    opener.kill()

    disk.remount()
    opener = on_disk()
    assert opener.read(OLD) == 1
    opener.save(NEW)
    assert opener.read(NEW) == 1


def test_dram_serves_on_over_a_dead_disk(disk, on_disk):
    opener = on_disk(dram=64 * MIB)
    opener.save(OLD)
    disk.cut_power()
    assert not saves(opener, NEW)
    assert opener.read([*OLD, *NEW]) == 1


def test_reads_pass_writes_that_hang(disk, on_disk):
    writer, reader = on_disk(), on_disk()
    writer.save(OLD)
    assert reader.read(OLD) == 1
    with disk.frozen():
        writer.start_puts(NEW)
        assert [opener.read(OLD) for opener in [writer, reader] * 3] == [1] * 6
    assert writer.finish_puts()
    assert reader.read(NEW) == 1


def test_a_read_that_hangs_misses_and_never_lands_in_the_callers_memory(disk, cgroup, on_disk):
    group = cgroup("blkio", "io")

    def throttle(old, new):
        old, new = f"{disk.device} {old}", f"{disk.device} rbps={new}"
        group.set(("blkio.throttle.read_bps_device", old), ("io.max", new))

    opener = on_disk(*group.launcher)
    opener.save(OLD)
    throttle(2, 2)
    try:
        assert not any(opener.get_and_keep(0))
        assert opener.listed(OLD) == 1
    finally:
        throttle(0, "max")
    assert opener.stats()["stalls"] == 1
    # The drive is passed over until the read that hung has ended.
    until(lambda: opener.read(OLD) == 1)
    assert opener.kept_are_untouched()


def test_a_directory_deleted_under_a_running_store_frees_its_space_and_fills_again(disk, on_disk):
    empty_bytes = disk.free_bytes()
    writer, reader = on_disk(), on_disk()
    writer.save(OLD)
    assert reader.read(OLD) == 1
    # An opener that logs a use meanwhile makes a new index.
    while (disk.root / "store").exists():
        shutil.rmtree(disk.root / "store", ignore_errors=True)
    assert writer.read(OLD) == reader.read(OLD) == 0
    until(lambda: disk.free_bytes() > empty_bytes - MIB)
    with pytest.raises(rewarm.StorageError, match="No such file"):
        writer.save(NEW)

    newcomer = on_disk()
    newcomer.save(LATER)
    until(lambda: saves(writer, NEW))
    assert [opener.read([*NEW, *LATER]) for opener in (writer, reader, newcomer)] == [1, 1, 1]


def test_a_directory_emptied_under_a_running_store_is_a_store_again(tmp_path, start):
    opener = start()
    opener.open(tmp_path, dram=0, disk=96 * MIB)
    opener.save(OLD)
    for path in tmp_path.iterdir():
        path.unlink(missing_ok=True)
    opener.save([*OLD, *NEW])
    until(lambda: rewarm._native.run_command(["rewarm", "verify", f"--dir={tmp_path}"]) == 0)
    with rewarm.Store(tmp_path, dram=0, disk=96 * MIB) as store:
        until(lambda: [found["name"] for found in store.namespaces()] == ["model"])
    assert opener.read([*OLD, *NEW]) == 1


def test_dram_serves_and_weights_load_while_every_call_to_the_file_system_hangs(
    mounts, place, start, stack
):
    need("bindfs", "--version")
    real, served = place / "real", place / "served"
    real.mkdir(), served.mkdir()
    server = subprocess.Popen([*mounts.launcher, "bindfs", "-f", "-oattr_timeout=0", real, served])
    stack.callback(lambda: (server.kill(), server.wait()))
    table = Path(f"/proc/{mounts.holder.pid}/mounts")
    until(lambda: server.poll() is not None or str(served) in table.read_text())
    if server.poll() is not None:
        pytest.skip("this user may not mount FUSE")
    opener, newcomer = start(*mounts.launcher), start(*mounts.launcher)
    opener.open(served, dram=64 * MIB, disk=96 * MIB)
    opener.save(OLD)
    checkpoint = place / "model.safetensors"
    checkpoint.write_bytes(safetensors.numpy.save({"w": np.arange(200, dtype=np.uint8)}))
    server.send_signal(signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, server.pid, os.WSTOPPED)
        assert opener.listed(OLD) == opener.read(OLD) == 1
        opener.put(NEW)
        assert opener.read(NEW) == 1
        assert opener.stats()["dram"]["hits"] > 0
        loaded = opener.load(checkpoint)
    finally:
        server.send_signal(signal.SIGCONT)
    assert loaded == [list(range(200)), opener.load(checkpoint)[1]]
    opener.save([])
    newcomer.open(served, dram=0, disk=96 * MIB)
    assert newcomer.read(NEW) == 1
