"""SeaweedFS, Valkey and Azurite."""

import base64
import contextlib
import json
import os
from collections.abc import Sequence
from typing import Any

from .process import Process, free_ports

KEYS = {"AWS_ACCESS_KEY_ID": "rewarm-test", "AWS_SECRET_ACCESS_KEY": "rewarm-test-secret"}
READ_ONLY_KEYS = {"AWS_ACCESS_KEY_ID": "reader", "AWS_SECRET_ACCESS_KEY": "reader-secret"}
BUCKET = "rewarm"


class S3(Process):
    """SeaweedFS with one bucket. `launcher` may put it in a network namespace."""

    def __init__(self, host: str = "127.0.0.1", launcher: Sequence[str] = ()) -> None:
        super().__init__(host)
        identities = [
            {
                "name": keys["AWS_ACCESS_KEY_ID"],
                "credentials": [dict(zip(("accessKey", "secretKey"), keys.values(), strict=True))],
                "actions": actions,
            }
            for keys, actions in [(KEYS, ["Admin"]), (READ_ONLY_KEYS, ["Read", "List"])]
        ]
        (self.dir / "s3.json").write_text(json.dumps({"identities": identities}))
        parts = [f"{p}.port{g}" for p in ("s3", "master", "volume", "filer") for g in ("", ".grpc")]
        ports = dict(zip(parts, free_ports(len(parts)), strict=True))
        self.port = ports["s3.port"]
        # A new master waits 15 s between volumes, and fails large uploads meanwhile.
        command = [*launcher, "env", "WEED_MASTER_VOLUME_GROWTH_COPY_1=1"]
        command += ["weed", "server", "-s3", "-s3.config=s3.json", "-dir=."]
        command += [f"-ip={host}", f"-ip.bind={host}", "-master.telemetry=false"]
        command += ["-s3.port.iceberg=0", "-volume.max=8"]
        command += ["-volume.minFreeSpace=0", *(f"-{name}={port}" for name, port in ports.items())]
        self._launch(command, self._make_bucket)

    def _make_bucket(self) -> None:
        client = self.client()
        with contextlib.suppress(Exception):
            client.create_bucket(Bucket=BUCKET)
        client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(1 << 20))

    def environment(self, port: int | None = None) -> dict[str, str]:
        """Static keys and this endpoint, or a proxy's on loopback, so nothing else is asked."""
        endpoint = f"127.0.0.1:{port}" if port else f"{self.host}:{self.port}"
        return KEYS | {
            "AWS_ENDPOINT_URL": f"http://{endpoint}",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": f"127.0.0.1,{self.host}",
        }

    def client(self, port: int | None = None) -> Any:
        import boto3
        from botocore.config import Config

        return boto3.client(
            "s3",
            endpoint_url=self.environment(port)["AWS_ENDPOINT_URL"],
            region_name="us-east-1",
            config=Config(max_pool_connections=32, retries={"total_max_attempts": 1}, proxies={}),
            **{name.lower(): value for name, value in KEYS.items()},
        )


class Valkey(Process):
    """Valkey with a password, and a user `reader` who may not write."""

    PASSWORD = "rewarm-test-secret"

    def __init__(self) -> None:
        super().__init__("127.0.0.1")
        [self.port] = free_ports(1)
        self.url = f"redis://:{self.PASSWORD}@{self.host}:{self.port}"
        self.read_only_url = f"redis://reader:reader-secret@{self.host}:{self.port}"
        command: list[object] = ["valkey-server", "--bind", self.host, "--port", self.port]
        command += ["--requirepass", self.PASSWORD, "--save", ""]
        command += ["--user", "reader", "on", ">reader-secret", "~*", "+@read", "+@connection"]
        self._launch(command, lambda: self.client().ping())

    def client(self) -> Any:
        import redis

        return redis.Redis.from_url(self.url)


class Azurite(Process):
    """Microsoft's emulator of Azure's blob storage, with one container."""

    def __init__(self) -> None:
        super().__init__("127.0.0.1")
        [self.port] = free_ports(1)
        key = base64.b64encode(KEYS["AWS_SECRET_ACCESS_KEY"].encode()).decode()
        self.connection_string = (
            f"DefaultEndpointsProtocol=http;AccountName=test;AccountKey={key};"
            f"BlobEndpoint=http://{self.host}:{self.port}/test;"
        )
        command: list[object] = ["env", f"AZURITE_ACCOUNTS=test:{key}", "azurite-blob"]
        command += ["--blobHost", self.host, "--blobPort", self.port, "--silent"]
        command += ["--disableTelemetry", "--skipApiVersionCheck"]
        self._launch(command, lambda: self.client().create_container())

    def client(self) -> Any:
        from azure.storage.blob import ContainerClient

        return ContainerClient.from_connection_string(self.connection_string, BUCKET, retry_total=0)
