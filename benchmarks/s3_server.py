"""A MinIO server on the loopback address, and a proxy in front of it that injects latency, errors and outages."""

from __future__ import annotations

import contextlib
import os
import random
import re
import secrets
import socket
import subprocess
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from runner.storage import Location

_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) \S+ HTTP/1\.1\r\n")
_SLOW_DOWN = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


@contextlib.contextmanager
def minio(folder: Path) -> Iterator[Location]:
    """Start MinIO and yield an empty bucket. While it runs, the environment holds its address and credentials."""
    import s3fs

    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    variables = dict.fromkeys(("AWS_ACCESS_KEY_ID", "MINIO_ROOT_USER"), "test")
    variables |= dict.fromkeys(("AWS_SECRET_ACCESS_KEY", "MINIO_ROOT_PASSWORD"), secrets.token_hex(12))
    variables |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "AWS_ENDPOINT_URL": f"http://{address}"}
    with mock.patch.dict(os.environ, variables, AWS_EC2_METADATA_DISABLED="true"):
        s3fs.S3FileSystem.clear_instance_cache()
        command = ["minio", "server", "--quiet", "--address", address, "--certs-dir", f"{folder}/certs", f"{folder}/s3"]
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            while not _is_ready(address):
                if server.poll() is not None:
                    raise RuntimeError(f"minio exited with code {server.returncode}.")
                time.sleep(0.1)
            (bucket := Location.of("s3://bucket")).fs.mkdir("bucket")
            yield bucket
        finally:
            server.kill()
            server.wait()
            s3fs.S3FileSystem.clear_instance_cache()


def _is_ready(address: str) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(f"http://{address}/minio/health/cluster", timeout=5):
        return True
    return False


class Relay:
    """A TCP proxy for the server that `minio` started. `delay`, `errors` and `away` can be changed at any time."""

    delay = 0.0
    """The latency added to each request, in seconds."""
    errors = 0.0
    """The fraction of requests that fail. Half of those get a 503, and half take effect but lose their response."""
    away = False
    """Whether to drop all connections, as in an outage."""

    def __init__(self) -> None:
        self.requests: list[str] = []
        """The first line of each request so far."""
        self._server = ("127.0.0.1", int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2]))
        self._listener, self._rng = socket.create_server(("127.0.0.1", 0), backlog=128), random.Random(0)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._forward_requests, args=(self._listener.accept()[0],), daemon=True).start()

    def _forward_requests(self, client: socket.socket) -> None:
        drop_response = threading.Event()
        with contextlib.suppress(OSError), client, socket.create_connection(self._server) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            threading.Thread(target=self._forward_responses, args=(server, client, drop_response), daemon=True).start()
            while (data := client.recv(1 << 20)) and not self.away:
                if request := _REQUEST.match(data):
                    self.requests.append(request[0].decode().strip())
                    time.sleep(self.delay)
                    if (draw := self._rng.random()) < self.errors / 2:
                        client.sendall(_SLOW_DOWN)
                        break
                    if draw < self.errors:
                        drop_response.set()
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)

    def _forward_responses(self, server: socket.socket, client: socket.socket, drop_response: threading.Event) -> None:
        with contextlib.suppress(OSError):
            while (data := server.recv(1 << 20)) and (not drop_response.is_set() or data.startswith(b"HTTP/1.1 100")):
                client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)
