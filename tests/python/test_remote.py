"""One suite for every kind of remote."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from command import report
from remotes import Bucket, Container, Keyspace, Mount, chain, hits, packs
from waiting import until

MIB = 1 << 20


@pytest.fixture(params=["s3", "azure", "valkey", "mount"])
def remote(request, tmp_path):
    if request.param == "mount":
        return Mount(tmp_path / "a mount")
    kind = {"s3": Bucket, "azure": Container, "valkey": Keyspace}[request.param]
    return kind(request.getfixturevalue(request.param))


@pytest.fixture
def share(node, remote):
    """Puts a chain on a host of its own, and flushes."""

    def share(keys, values, **settings):
        store, kv = node(remote.url, **settings)
        kv.put(keys, values)
        store.flush()
        store.close()
        return keys, values

    return share


def requests(store):
    return store.stats()["remote"]["requests"]


def command(remote, tmp_path, *arguments, status=0):
    """As a job that has no store of its own runs it."""
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path / "no store")):
        return report(*arguments, "--remote", remote.url, status=status)


def test_a_new_node_restores_in_few_requests_and_keeps_what_it_got(node, remote):
    keys, values = chain("long", 400, 256 << 10)
    writer, kv = node(remote.url)
    kv.put(keys, values)
    writer.flush()
    reader, kv = node(remote.url, "reader")
    assert kv.prefix([*keys, b"more"]) == 400
    assert kv.locate(keys[:1]) == ["remote"]
    assert hits(kv, keys, values) == 400
    assert max(requests(writer), requests(reader)) <= 100 / 4
    assert reader.stats()["remote"]["writes"] == 0
    reader.close()
    assert hits(node(None, "reader")[1], keys, values) == 400


def test_values_from_one_byte_to_more_than_a_pack(node, remote, share):
    keys = [b"tiny", b"huge", b"last"]
    values = [b"x", chain("huge", 1, 40 * MIB + 1)[1][0], b"yz"]
    share(keys, values, dram=0)
    many = share(*chain("many", 5000, 3), disk=0)
    _, kv = node(remote.url, dram=0)
    assert (hits(kv, keys, values), hits(kv, *many)) == (3, 5000)


def test_a_prompt_that_branches_inside_a_pack(node, remote, share):
    stem, first, second = chain("stem", 5), chain("first", 5), chain("second", 7)
    branches = [share(stem[0] + tail[0], stem[1] + tail[1]) for tail in (first, second)]
    assert sum(len(remote.read(name)) for name in packs(remote)) < 18 * 10_000
    for keys, values in branches:
        _, kv = node(remote.url)
        assert hits(kv, keys, values) == len(keys)
    # This host has the stem already, so its first missing key starts no pack.
    store, kv = node(None, "partial")
    kv.put(*stem)
    store.close()
    assert node(remote.url, "partial")[1].prefix(branches[0][0]) == 10


def test_a_chat_adds_a_pack_a_turn_and_routes_to_them(node, remote):
    store, kv = node(remote.url)
    keys, values = chain("chat", 60)
    for turn in range(0, 60, 3):
        kv.put(keys[turn : turn + 3], values[turn : turn + 3], after=keys[:turn])
        store.flush()
    routes = [name for name in remote.names() if name.endswith(".route")]
    assert (len(packs(remote)), len(routes)) == (20, 2)
    assert hits(node(remote.url)[1], keys, values) == 60
    remote.write(routes[0], b"nonsense, and of a length that is odd too")
    assert hits(node(remote.url)[1], keys, values) == 60


def test_nodes_that_write_at_once_lose_nothing(node, remote, share):
    stem = chain("stem", 4)
    tails = [chain(f"tail {number}", 3 + number) for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        chains = list(pool.map(lambda tail: share(stem[0] + tail[0], stem[1] + tail[1]), tails))
    for keys, values in chains:
        assert hits(node(remote.url)[1], keys, values) == len(keys)


def test_a_node_learns_of_new_blocks_unasked_and_unflushed(node, remote):
    keys, values = chain("new", 4)
    (_, writes), (_, reads) = node(remote.url), node(remote.url)
    assert (reads.prefix(keys), hits(reads, keys, values)) == (0, 0)
    writes.start_put(keys, values).wait()
    until(lambda: reads.start_lookup(keys).wait() == [True] * 4)
    reads.prefetch(keys)
    until(lambda: reads.locate(keys) == ["dram"] * 4)


def test_the_openers_of_one_host_fetch_the_same_bytes_once(node, remote, share):
    keys, values = share(*chain("shared", 40, MIB))
    openers = [node(remote.url, "host") for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda opener: hits(opener[1], keys, values), openers)) == [40] * 4
    assert sum(store.stats()["remote"]["hits"] for store, _ in openers) == 40


DAMAGE = {
    "deleted": lambda remote, name: remote.delete(name),
    "truncated": lambda remote, name: remote.write(name, remote.read(name)[:-5000]),
    "emptied": lambda remote, name: remote.write(name, b""),
    "table overwritten": lambda remote, name: remote.write(
        name, bytes(40) + remote.read(name)[40:]
    ),
    "record overwritten": lambda remote, name: remote.write(
        name, remote.read(name)[:-5000] + bytes(5000)
    ),
}


@pytest.mark.parametrize(
    ("damage", "after_lookup"),
    [(damage, False) for damage in DAMAGE]
    + [(damage, True) for damage in DAMAGE if damage != "table overwritten"],
)
def test_a_damaged_pack_is_a_miss_and_the_next_put_heals_it(
    node, remote, share, damage, after_lookup
):
    keys, values = share(*chain("damaged", 10))
    store, kv = node(remote.url)
    assert not after_lookup or kv.prefix(keys) == 10
    DAMAGE[damage](remote, *packs(remote))
    assert hits(kv, keys, values) < 10
    assert store.stats()["remote"]["problem"] is None
    kv.put(keys, values)
    store.flush()
    assert hits(node(remote.url)[1], keys, values) == 10


def test_max_age_covers_the_remote(node, remote, share):
    keys, _ = share(*chain("old", 3))
    time.sleep(1.1)
    assert node(remote.url, max_age=1)[1].prefix(keys) == 0
    assert node(remote.url, max_age=3600)[1].prefix(keys) == 3


def test_the_commands_cover_the_remote_and_spare_strangers(node, remote, share, tmp_path):
    old = share(*chain("old", 10))
    [damaged] = packs(remote)
    time.sleep(1.1)
    new = [share(*chain(f"new {number}", 10)) for number in range(2)]
    strangers = [damaged + ".bak", "rewarm-1/notes.txt"]
    for name in strangers:
        remote.write(name, b"someone else's")
    [listed] = command(remote, tmp_path, "ls")
    assert (listed["name"], listed["remote"]["packs"]) == ("model", 3)
    assert command(remote, tmp_path, "verify")["checked"]["blocks"] == 30

    removed = command(remote, tmp_path, "gc", "--remote-size", "250kB")["removed"]["remote"]
    assert removed["packs"] == 1
    assert [node(remote.url)[1].prefix(keys) for keys, _ in [old, *new]] == [0, 10, 10]
    DAMAGE["record overwritten"](remote, packs(remote)[0])
    assert command(remote, tmp_path, "verify", status=1)["damaged_packs"] == 1
    assert command(remote, tmp_path, "gc", "--max-age", "1h")["removed"]["remote"]["packs"] == 0
    assert command(remote, tmp_path, "gc", "--max-age", "1ms")["removed"]["remote"]["packs"] == 1
    share(*old)
    assert command(remote, tmp_path, "purge", "model")["removed"]["remote"]["packs"] == 1
    assert remote.names() == sorted(strangers)


@pytest.mark.parametrize(("first", "most_requests"), [(92, 8), (80, 44)])
def test_the_last_blocks_of_a_chain_with_holes_are_found(node, remote, first, most_requests):
    keys, values = chain("window", 100)
    writer, kv = node(remote.url)
    for start, end in ((first, 96), (96, 100)):
        kv.put(keys[start:end], values[start:end], after=keys[:start])
        writer.flush()
    reader, kv = node(remote.url)
    out = [bytearray(len(value)) for value in values[92:]]
    assert kv.get(keys[92:], out, after=keys[:92]) == [True] * 8
    assert out == values[92:]
    assert requests(reader) <= most_requests
