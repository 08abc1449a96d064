"""Real servers for the remote tier's tests and benchmarks, and a proxy that misbehaves on request.

Everything listens on loopback, or on an address in a network namespace that the caller has made.
"""

from .process import free_ports
from .proxy import Proxy
from .stores import BUCKET, KEYS, READ_ONLY_KEYS, S3, Azurite, Valkey

__all__ = [
    "BUCKET",
    "KEYS",
    "READ_ONLY_KEYS",
    "S3",
    "Azurite",
    "Proxy",
    "Valkey",
    "free_ports",
]
