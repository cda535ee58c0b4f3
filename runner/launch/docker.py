"""Runs the docker CLI. Unlike an API client, it already knows the user's contexts and registry logins."""

from __future__ import annotations

import json
import subprocess
import sys
from typing import Any

from runner.errors import RunnerError, UserError


class Unreachable(UserError):
    """The Docker engine or the cluster is not installed, does not respond, or denies access."""


class DockerError(RunnerError):
    """A docker command reached the engine and failed."""


def docker(*arguments: str, stdin: bytes = b"", show: bool = False, with_errors: bool = False) -> str:
    """Run docker, and return its stdout, which includes stderr if `with_errors`.

    With `show`, all output is streamed to this process's stderr instead.
    """
    target = sys.__stderr__ if show else subprocess.PIPE
    try:
        done = subprocess.run(
            ["docker", *arguments],
            input=stdin,
            stdout=target,
            stderr=subprocess.STDOUT if with_errors else target,
            check=False,
        )
    except FileNotFoundError:
        raise Unreachable("Docker is not installed: there is no docker command on the PATH.") from None
    if done.returncode == 0:
        return (done.stdout or b"").decode(errors="replace").strip()
    stderr = (done.stderr or b"").decode(errors="replace").strip()
    if "permission denied" in stderr.lower() and "docker" in stderr and ".sock" in stderr:
        raise Unreachable("This user may not use Docker: join the docker group, or use a rootless engine.")
    if any(
        sign in stderr for sign in ("Cannot connect to the Docker daemon", "error during connect", "failed to connect")
    ):
        raise Unreachable("The Docker engine does not answer: start it, or check DOCKER_HOST.")
    last = stderr.splitlines()[-1] if stderr else "see its output above"
    raise DockerError(f"docker {arguments[0]} failed: {last}")


def compose_version() -> str:
    """Return the version of Docker's Compose plugin, or raise `Unreachable` if it is not installed."""
    try:
        return docker("compose", "version", "--short")
    except DockerError:
        raise Unreachable("Docker Compose is not installed: add its plugin, version 2 or later.") from None


def local_image(name: str) -> dict[str, Any] | None:
    """Return the result of `docker image inspect`, or None if the engine does not have the image."""
    try:
        return json.loads(docker("image", "inspect", name))[0]
    except DockerError:
        return None


def repository_of(name: str) -> str:
    """Return an image name without its tag or digest."""
    name = name.partition("@")[0]
    return name.rpartition(":")[0] if ":" in name.rpartition("/")[2] else name


def registry_digest(name: str, platform: str | None) -> str | None:
    """Return `repository@sha256:…` if the registry has this image, otherwise None. This needs no Docker engine."""
    # The engine allows plain HTTP to a loopback registry by default, but `docker manifest` needs the flag.
    insecure = ["--insecure"] if name.partition("/")[0].partition(":")[0] in ("localhost", "127.0.0.1") else []
    try:
        found = json.loads(docker("manifest", "inspect", "--verbose", *insecure, name))
    except DockerError:
        return None
    descriptors = [entry["Descriptor"] for entry in (found if isinstance(found, list) else [found])]
    architecture = (platform or "linux/amd64").split("/")[1]
    matching = [d for d in descriptors if d.get("platform", {}).get("architecture") == architecture] or descriptors
    return f"{repository_of(name)}@{matching[0]['digest']}"
