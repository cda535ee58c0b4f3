"""Finds the network interface over which a node reaches the others.

Left to itself, gloo listens on what the host's name resolves to. On Debian and Ubuntu that is a loopback address.
"""

from __future__ import annotations

import socket

import psutil


def resolved(host: str) -> str | None:
    """None while the name does not resolve, as a new pod's may not."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:
        return None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def interface_towards(address: str) -> str | None:
    """The interface that this machine would send from, or that has this address."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            # This only looks up the route. Nothing is sent.
            probe.connect((address, 9))
            own = probe.getsockname()[0]
    except OSError:
        return None
    return next((name for name, entries in psutil.net_if_addrs().items() if own in [e.address for e in entries]), None)
