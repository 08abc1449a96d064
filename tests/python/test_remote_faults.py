"""A remote that is slow, down or set up wrongly, and the ways that credentials arrive."""

import json
import signal
import ssl
import subprocess
import sys
from itertools import pairwise

import pytest
import servers
from command import run
from remotes import Bucket, Keyspace, Mount, chain, hits, packs
from waiting import until

import rewarm

MIB = 1 << 20


@pytest.fixture
def proxy(s3, monkeypatch):
    with servers.Proxy(s3.host, s3.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.environment(proxy.port)["AWS_ENDPOINT_URL"])
        yield proxy


def share(node, url, keys, values):
    store, kv = node(url)
    kv.put(keys, values)
    store.flush()
    return keys, values


def problem(store):
    return store.stats()["remote"]["problem"]


def assert_rides_out(outage, node, url):
    """`outage` is a context in which the remote does not work."""
    shared, own = share(node, url, *chain("shared", 24, MIB)), chain("own", 3)
    store, kv = node(url)
    assert kv.prefix(shared[0]) == 24
    with outage:
        assert hits(kv, *shared) == 0
        until(lambda: problem(store))
        kv.put(*own)
        assert (hits(kv, *own), kv.prefix(shared[0])) == (3, 0)
        with pytest.raises(rewarm.StorageError):
            store.flush()
    until(lambda: hits(kv, *shared) == 24)
    until(lambda: store.stats()["remote"]["unsent_chains"] == 0)
    assert hits(node(url)[1], *own) == 3


def test_a_stopped_s3_server_costs_misses_until_it_returns(node, s3):
    assert_rides_out(s3.stopped(), node, Bucket(s3).url)


def test_a_stopped_valkey_server_costs_misses_until_it_returns(node, valkey):
    assert_rides_out(valkey.stopped(), node, Keyspace(valkey).url)


def test_throttling_costs_misses_until_it_ends(node, s3, proxy):
    class Throttled:
        def __enter__(self):
            proxy.refuse("503 Service Unavailable", "SlowDown")

        def __exit__(self, *_):
            proxy.answer = None

    assert_rides_out(Throttled(), node, Bucket(s3).url)


def test_a_transfer_that_stops_partway_is_resumed_once_and_then_misses(node, s3, proxy):
    url = Bucket(s3).url
    keys, values = share(node, url, *chain("shared", 7, MIB))
    proxy.stalls = 1
    assert hits(node(url)[1], keys, values) == 7
    assert b"range: bytes=36" in proxy.requests[-1]
    proxy.stalls = 2
    _, kv = node(url)
    assert hits(kv, keys, values) == 0
    until(lambda: hits(kv, keys, values) == 7)


def test_what_was_not_uploaded_at_a_kill_goes_up_after_the_restart(node, s3, proxy, tmp_path):
    remote = Bucket(s3)
    proxy.refuse("503 Service Unavailable", "SlowDown")
    script = (
        "import sys, rewarm\n"
        "store = rewarm.Store(sys.argv[1], dram=0, disk='64MiB', remote=sys.argv[2])\n"
        f"store.namespace('model').put(*{chain('unsent', 5, 100)})\n"
        "print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, tmp_path / "host", remote.url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as process:
        assert process.stdout.readline() == b"\n"
        until(lambda: next((tmp_path / "host").glob("*-uploads")).stat().st_size)
        process.send_signal(signal.SIGKILL)
    proxy.answer = None
    assert packs(remote) == []
    node(remote.url, "host")[0].close()
    assert hits(node(remote.url)[1], *chain("unsent", 5, 100)) == 5
    assert list((tmp_path / "host").glob("*-uploads")) == []


def test_read_only_access_reads_and_flushes_quietly(node, s3, valkey, monkeypatch, capfd):
    bucket, keyspace = Bucket(s3), Keyspace(valkey)
    shared = [share(node, remote.url, *chain("shared", 3)) for remote in (bucket, keyspace)]
    for name, value in servers.READ_ONLY_KEYS.items():
        monkeypatch.setenv(name, value)
    for remote, url in [(bucket, bucket.url), (keyspace, valkey.read_only_url)]:
        store, kv = node(url)
        kv.put(*chain("own", 3))
        store.flush()
        assert (hits(kv, *shared[0]), len(packs(remote)), problem(store)) == (3, 1, None)
        assert "read-only" in capfd.readouterr().err


def assert_named(cause, url, node, tmp_path, capfd):
    store, kv = node(url)
    kv.put(*chain("own", 1))
    assert hits(kv, *chain("own", 1)) == 1
    with pytest.raises(rewarm.StorageError, match=cause) as raised:
        store.flush()
    command = [sys.executable, "-m", "rewarm", "doctor", "--dir", tmp_path, "--remote", url]
    doctor = subprocess.run(command, capture_output=True, text=True)
    assert doctor.returncode == 1
    for text in (
        capfd.readouterr().err,
        doctor.stdout,
        json.dumps(store.stats()),
        str(raised.value),
    ):
        assert cause in text
        assert "-secret" not in text


@pytest.mark.parametrize(
    ("variables", "bucket", "cause"),
    [
        ({"AWS_ACCESS_KEY_ID": "unknown"}, servers.BUCKET, "access key is not known"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, servers.BUCKET, "secret key is wrong"),
        ({}, "absent", "does not exist"),
    ],
)
def test_a_wrong_key_or_bucket_is_named(
    s3, variables, bucket, cause, node, tmp_path, capfd, monkeypatch
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert_named(cause, f"s3://{bucket}/x", node, tmp_path, capfd)


def test_a_wrong_region_or_endpoint_is_named(proxy, node, tmp_path, capfd):
    proxy.refuse("400 Bad Request", "AuthorizationHeaderMalformed")
    assert_named("another region", f"s3://{servers.BUCKET}", node, tmp_path, capfd)
    proxy.close()
    cause = f"the endpoint http://127.0.0.1:{proxy.port} does not answer"
    assert_named(cause, f"s3://{servers.BUCKET}", node, tmp_path, capfd)


def test_a_missing_mount_is_named_and_not_made(node, tmp_path, capfd):
    assert_named("is it mounted", (tmp_path / "nfs/rewarm").as_uri(), node, tmp_path, capfd)
    assert not (tmp_path / "nfs").exists()


def test_a_wrong_password_is_named(valkey, node, tmp_path, capfd):
    url = valkey.url.replace(valkey.PASSWORD, "wrong-secret")
    assert_named("password is missing or wrong", url, node, tmp_path, capfd)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("bucket/path", "give an s3://"),
        ("ftp://user:my-secret@127.0.0.1", "give an s3://"),
        ("s3://", "no bucket"),
        ("s3://key:my-secret@bucket", "not in the URL"),
        ("redis://default:1#my-secret@127.0.0.1", "%23"),
        ("file://relative/path", "file:///path"),
    ],
)
def test_a_malformed_url_is_refused(url, cause):
    with pytest.raises(rewarm.InvalidArgument, match=cause) as raised:
        rewarm.Store(remote=url)
    assert "my-secret" not in str(raised.value)


@pytest.mark.parametrize("source", ["file", "process"])
def test_an_aws_profile_gives_the_keys(source, s3, node, tmp_path, monkeypatch):
    key, secret = servers.KEYS.values()
    printed = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret}
    (tmp_path / "keys.json").write_text(json.dumps(printed))
    config = "[profile work]\r\nregion = us-east-1\r\n"
    credentials = f"# mine\n[work]\naws_access_key_id={key}\naws_secret_access_key = {secret}\n"
    if source == "process":
        config, credentials = config + f"credential_process = cat '{tmp_path}/keys.json'\n", ""
    url = Bucket(s3).url
    for name, text in [("AWS_CONFIG_FILE", config), ("AWS_SHARED_CREDENTIALS_FILE", credentials)]:
        (tmp_path / name).write_text(text)
        monkeypatch.setenv(name, str(tmp_path / name))
    for name in servers.KEYS:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_PROFILE", "typo")
    with pytest.raises(rewarm.InvalidArgument, match="typo"):
        node(url)
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert hits(node(url)[1], *share(node, url, *chain("shared", 2))) == 2


@pytest.fixture
def private_ca(tmp_path):
    """The path of a CA's certificate, and a wrapper that serves sockets under it."""

    def openssl(name, *options):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*command.split(), *files, *options], cwd=tmp_path, check=True)

    openssl("ca")
    extensions = ["subjectAltName=IP:127.0.0.1", "basicConstraints=CA:FALSE"]
    openssl("server", "-CA", "ca.pem", "-CAkey", "ca.key", *(f"-addext={it}" for it in extensions))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    return str(tmp_path / "ca.pem"), lambda plain: context.wrap_socket(plain, server_side=True)


def test_a_private_ca_and_server_side_encryption(s3, private_ca, node, monkeypatch):
    (bundle, wrap), url = private_ca, Bucket(s3).url
    with servers.Proxy(s3.host, s3.port, wrap) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{proxy.port}")
        assert "certificate" in problem(node(url)[0])
        monkeypatch.setenv("AWS_CA_BUNDLE", bundle)
        monkeypatch.setenv("AWS_SERVER_SIDE_ENCRYPTION", "sse-c")
        monkeypatch.setenv("AWS_SSE_CUSTOMER_KEY_BASE64", "a" * 42 + "A=")
        keys, values = share(node, url, *chain("shared", 20))
        assert hits(node(url)[1], keys, values) == 20
        assert b"x-amz-server-side-encryption-customer-algorithm" in proxy.requests[-1]


def test_a_mount_is_private_unless_it_is_a_groups(node, tmp_path):
    for mode, expected in [(0o777, 0o700), (0o2770, 0o2770)]:
        mount = Mount(tmp_path / oct(mode))
        mount.path.mkdir()
        mount.path.chmod(mode)
        share(node, mount.url, *chain("shared", 1))
        modes = {path.stat().st_mode & 0o7777 for path in mount.path.rglob("*")}
        assert modes == {expected, expected & 0o660}


def test_purge_removes_what_a_killed_upload_left_on_a_mount(node, tmp_path):
    mount = Mount(tmp_path / "mount")
    share(node, mount.url, *chain("shared", 1))
    mount.write(packs(mount)[0] + "#1", b"half a pack")
    run("purge", "--all", "--dir", node(mount.url)[0].dirs[0], "--remote", mount.url)
    assert mount.names() == []


def test_a_slip_in_a_command_deletes_nothing(node, tmp_path):
    mount = Mount(tmp_path / "mount")
    share(node, mount.url, *chain("shared", 1))
    flags = ["--remote", mount.url, "--dir"]
    assert "no store in" in run("purge", "--all", *flags, tmp_path / "typo", status=2)
    flags += node(mount.url)[0].dirs
    assert "give a unit" in run("gc", "--remote-size", 500, *flags, status=2)
    assert len(packs(mount)) == 1


def test_a_purge_erases_what_it_reaches_and_names_the_rest(node, s3, proxy, tmp_path):
    url, own = Bucket(s3).url, chain("own", 3)
    store, kv = node(url, dram=0)
    for more, cause in [(["--dir", tmp_path / "lost"], "lost"), (["--remote", url], "throttling")]:
        proxy.answer = None
        kv.put(*own)
        store.flush()
        proxy.refuse("503 Service Unavailable", "SlowDown")
        assert cause in run("purge", "model", "--dir", *store.dirs, *more, status=2)
        assert "disk" not in kv.locate(own[0])
        store.namespace("model")


def test_a_chain_that_is_put_again_after_a_purge_is_sent_again(node, tmp_path):
    mount, own = Mount(tmp_path / "mount"), chain("own", 3)
    store, kv = node(mount.url)
    kv.put(*own)
    store.flush()
    run("purge", "--all", "--dir", *store.dirs, "--remote", mount.url)
    until(lambda: kv.locate(own[0]) == [None] * 3)
    kv.put(*own)
    store.flush()
    assert len(packs(mount)) == 1


@pytest.mark.parametrize(
    "answer", [("404 Not Found", "NoSuchKey"), ("403 Forbidden", "AccessDenied")]
)
def test_a_refused_upload_is_reported_and_sent_later(answer, node, s3, proxy):
    remote, later = Bucket(s3), chain("later", 3)
    store, kv = node(remote.url)
    kv.put(*chain("first", 1))
    store.flush()
    proxy.refuse(*answer)
    kv.put(*later)
    with pytest.raises(rewarm.StorageError):
        store.flush()
    proxy.answer = None
    store.flush()
    assert hits(node(remote.url)[1], *later) == 3


def test_routes_spare_a_long_chat_most_round_trips(node, s3, proxy):
    url, (keys, values) = Bucket(s3).url, chain("chat", 26)
    store, kv = node(url)
    for turn in range(26):
        kv.put(keys[: turn + 1], values[: turn + 1])
        store.flush()
    _, kv = node(url)
    proxy.delay_seconds = 0.4
    proxy.arrivals.clear()
    lookup = kv.start_lookup(keys)
    until(lambda: kv.locate(keys[-1:]) == ["remote"])
    # A request that had to wait for another's answer arrives at least one delay after it.
    rounds = 1 + sum(later - earlier >= 0.4 for earlier, later in pairwise(proxy.arrivals))
    assert len(proxy.arrivals) == 26 + 3
    assert rounds <= 12
    assert lookup.wait()
