"""Each kind of remote that can run here, with a way to reach its objects behind rewarm's back."""

import random
import uuid

import servers


class Mount:
    def __init__(self, path):
        self.path, self.url = path, path.as_uri()

    def names(self):
        return sorted(str(p.relative_to(self.path)) for p in self.path.rglob("*") if p.is_file())

    def read(self, name):
        return (self.path / name).read_bytes()

    def write(self, name, content):
        (self.path / name).write_bytes(content)

    def delete(self, name):
        (self.path / name).unlink()


class Bucket:
    def __init__(self, server):
        self.client, self.prefix = server.client(), f"{uuid.uuid4()}/a b/"
        self.url = f"s3://{servers.BUCKET}/{self.prefix}"

    def _at(self, name):
        return {"Bucket": servers.BUCKET, "Key": self.prefix + name}

    def names(self):
        listed = self.client.list_objects_v2(Bucket=servers.BUCKET, Prefix=self.prefix)
        return sorted(it["Key"].removeprefix(self.prefix) for it in listed.get("Contents", []))

    def read(self, name):
        return self.client.get_object(**self._at(name))["Body"].read()

    def write(self, name, content):
        self.client.put_object(**self._at(name), Body=content)

    def delete(self, name):
        self.client.delete_object(**self._at(name))


class Container:
    def __init__(self, server):
        self.client, self.prefix = server.client(), f"{uuid.uuid4()}/"
        self.url = f"az://{servers.BUCKET}/{self.prefix}"

    def names(self):
        names = self.client.list_blob_names(name_starts_with=self.prefix)
        return sorted(name.removeprefix(self.prefix) for name in names)

    def read(self, name):
        return self.client.download_blob(self.prefix + name).readall()

    def write(self, name, content):
        self.client.upload_blob(self.prefix + name, content, overwrite=True)

    def delete(self, name):
        self.client.delete_blob(self.prefix + name)


class Keyspace:
    def __init__(self, server):
        self.client, self.url = server.client(), server.url
        self.client.flushall()
        self.read, self.write, self.delete = self.client.get, self.client.set, self.client.delete

    def names(self):
        return sorted(name.decode() for name in self.client.scan_iter())


def packs(remote):
    return [name for name in remote.names() if name.endswith(".pack")]


def chain(name, count, size=10_000, start=0):
    keys = [f"{name}/{depth}".encode() for depth in range(start, start + count)]
    return keys, [random.Random(key).randbytes(size) for key in keys]


def hits(kv, keys, values):
    """How many keys hit. Every hit must be exact."""
    out = [bytearray(len(value)) for value in values]
    found = kv.get(keys, out)
    assert all(got == value for hit, got, value in zip(found, out, values, strict=True) if hit)
    return sum(found)
