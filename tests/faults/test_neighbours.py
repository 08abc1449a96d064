"""Processes that share a directory, and disagree about the rest."""

import glob
import time

import pytest
from chains import MIB, allocated
from sandbox import need
from waiting import until

import rewarm

OLD, NEW = range(30), range(100, 130)
YEAR_SECONDS = 365 * 86400


@pytest.fixture
def container(start):
    """Starts a process with its own process ids, IPC and network, as process 1 there."""
    launcher = ["unshare", "--pid", "--ipc", "--net", "--mount-proc", "--kill-child"]
    need(*launcher, "true")
    return lambda *inner: start(*launcher, *inner)


class Clock:
    """The wall clock of the processes that are started behind its launcher."""

    def __init__(self, path):
        libraries = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")
        if not libraries:
            pytest.skip("libfaketime is not installed")
        self.path = path
        self.launcher = [
            "env",
            f"LD_PRELOAD={libraries[0]}",
            f"FAKETIME_TIMESTAMP_FILE={path}",
            "FAKETIME_NO_CACHE=1",
            "FAKETIME_DONT_FAKE_MONOTONIC=1",
            "FAKETIME_DISABLE_SHM=1",
            "NO_FAKE_STAT=1",
        ]
        self.jump(0)

    def jump(self, ahead_seconds):
        draft = self.path.with_suffix(".draft")
        draft.write_text(f"{ahead_seconds:+}\n")
        draft.replace(self.path)


@pytest.fixture
def clock(place):
    return Clock(place / "clock")


def command(*arguments):
    return rewarm._native.run_command(["rewarm", *map(str, arguments)])


def test_a_clock_that_jumps_loses_nothing_and_stalls_nobody(tmp_path, start, clock):
    jumper, steady, saved = start(*clock.launcher), start(), []
    for opener in (jumper, steady):
        opener.open(tmp_path, dram=4 * MIB, disk=96 * MIB)
    for step, years in enumerate([1, -1, 200, -50, 0]):
        numbers = range(step * 10, step * 10 + 10)
        jumper.start_puts(numbers[:2])
        clock.jump(years * YEAR_SECONDS)
        assert abs(jumper.now() - time.time() - years * YEAR_SECONDS) < 86400
        assert jumper.finish_puts()
        jumper.save(numbers[2:6])
        steady.save(numbers[6:])
        saved += numbers
        assert jumper.read(saved) == steady.read(saved) == 1


@pytest.mark.parametrize(("before", "after"), [(0, YEAR_SECONDS), (YEAR_SECONDS, 0)])
def test_no_jump_keeps_a_block_past_max_age(tmp_path, start, clock, before, after):
    clock.jump(before)
    opener = start(*clock.launcher)
    opener.open(tmp_path, dram=4 * MIB, disk=96 * MIB, max_age="1d")
    opener.save(OLD)
    clock.jump(after)
    assert opener.listed(OLD) == opener.read(OLD) == 0
    opener.save(OLD)
    assert opener.read(OLD) == 1


def test_a_purge_reaches_blocks_from_before_the_clock_went_back(tmp_path, container, clock):
    clock.jump(3600)
    opener = container(*clock.launcher)
    opener.open(tmp_path, dram=64 * MIB, disk=96 * MIB)
    opener.save(OLD)
    clock.jump(0)
    assert command("purge", "--all", "--dir", tmp_path) == 0
    until(lambda: opener.read(OLD) == 0)


def test_a_budget_that_is_lowered_between_runs_holds_from_the_open(tmp_path, start):
    opener = start()
    opener.open(tmp_path, dram=64 * MIB, disk=96 * MIB)
    opener.save(range(150))
    opener.kill()
    assert allocated(tmp_path) > 40 * MIB
    opener = start()
    opener.open(tmp_path, dram=4 * MIB, disk=16 * MIB)
    assert 8 * MIB < allocated(tmp_path) <= 16 * MIB
    assert opener.stats()["dram"]["budget_bytes"] == 4 * MIB
    assert opener.listed(range(150)) == opener.read(range(150)) > 0


def test_of_two_openers_the_smaller_disk_and_the_first_dram_win(tmp_path, start):
    small, large = start(), start()
    small.open(tmp_path, dram=4 * MIB, disk=16 * MIB)
    large.open(tmp_path, dram=64 * MIB, disk=48 * MIB)
    assert large.stats()["dram"]["budget_bytes"] == 4 * MIB
    for first in range(0, 200, 50):
        large.save(range(first, first + 50))
        assert allocated(tmp_path) <= 48 * MIB
    until(lambda: allocated(tmp_path) <= 16 * MIB)
    assert small.read(range(200)) > 0
    small.close()
    large.save(range(200, 300))
    assert 16 * MIB < allocated(tmp_path) <= 48 * MIB


def test_containers_share_through_the_disk_and_outlive_each_other(tmp_path, container):
    first, second = container(), container()
    for opener in (first, second):
        opener.open(tmp_path, dram=32 * MIB, disk=96 * MIB)
    first.save(OLD)
    assert second.stats()["dram"]["blocks"] == 0
    second.save(NEW)
    assert first.read(NEW) == second.read(OLD) == 1
    # Both are process 1, and neither may take the other for dead.
    assert command("gc", "--dir", tmp_path) == 0
    second.save(range(200, 210))
    first.start_puts(range(300, 330))
    first.kill()

    third = container()
    third.open(tmp_path, dram=32 * MIB, disk=96 * MIB)
    assert third.read([*OLD, *NEW, *range(200, 210)]) == 1
    third.save(range(300, 330))
    assert second.read(range(300, 330)) == 1
    assert len(list(tmp_path.glob("*.rewarm-pool"))) <= 3
