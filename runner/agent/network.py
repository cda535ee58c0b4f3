"""Finds the network interface over which a node reaches the others.

By default gloo listens on the address that the host name resolves to. On Debian and Ubuntu that is a loopback address.
"""

from __future__ import annotations

import socket

import psutil


def resolve_host(host: str) -> str | None:
    """Return the host's IP address, preferring IPv4. Return None if the name does not resolve yet, as for a new pod."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:
        return None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def interface_toward(address: str) -> str | None:
    """Return the name of the interface that routes to `address`, or that has this address itself."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            # Connecting a UDP socket only looks up the route. No packet is sent.
            probe.connect((address, 9))
            source = probe.getsockname()[0]
    except OSError:
        return None
    return next(
        (name for name, entries in psutil.net_if_addrs().items() if source in [e.address for e in entries]), None
    )
