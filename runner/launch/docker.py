"""The docker command, which knows the user's contexts and registry logins."""

from __future__ import annotations

import json
import subprocess
import sys
from typing import Any

from runner.errors import RunnerError, UserError


class Unreachable(UserError):
    """The engine or the cluster is missing, or does not answer or admit us."""


class Refused(RunnerError):
    """docker ran and said no."""


def docker(*arguments: str, stdin: bytes = b"", show: bool = False, with_errors: bool = False) -> str:
    """Its standard output. With `show`, all output goes to our standard error as it comes."""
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
    said = (done.stderr or b"").decode(errors="replace").strip()
    if "permission denied" in said.lower() and "docker" in said and ".sock" in said:
        raise Unreachable("This user may not use Docker: join the docker group, or use a rootless engine.")
    if any(
        sign in said for sign in ("Cannot connect to the Docker daemon", "error during connect", "failed to connect")
    ):
        raise Unreachable("The Docker engine does not answer: start it, or check DOCKER_HOST.")
    last = said.splitlines()[-1] if said else "see its output above"
    raise Refused(f"docker {arguments[0]} failed: {last}")


def local_image(name: str) -> dict[str, Any] | None:
    try:
        return json.loads(docker("image", "inspect", name))[0]
    except Refused:
        return None


def repository_of(name: str) -> str:
    name = name.partition("@")[0]
    return name.rpartition(":")[0] if ":" in name.rpartition("/")[2] else name


def registry_digest(name: str, platform: str | None) -> str | None:
    """`repository@sha256:…` if the registry has this image. It needs no engine."""
    # The engine trusts plain HTTP on loopback by itself, but this command must be told.
    plain = ["--insecure"] if name.partition("/")[0].partition(":")[0] in ("localhost", "127.0.0.1") else []
    try:
        found = json.loads(docker("manifest", "inspect", "--verbose", *plain, name))
    except Refused:
        return None
    descriptors = [entry["Descriptor"] for entry in (found if isinstance(found, list) else [found])]
    architecture = (platform or "linux/amd64").split("/")[1]
    fitting = [d for d in descriptors if d.get("platform", {}).get("architecture") == architecture] or descriptors
    return f"{repository_of(name)}@{fitting[0]['digest']}"
