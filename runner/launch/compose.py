"""The Docker Compose launcher: one service per node, all on the same machine."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any

from runner.errors import UserError
from runner.launch import containers
from runner.launch.config import Compose
from runner.launch.containers import escape_dollars
from runner.launch.docker import DockerError, Unreachable, compose_version, docker
from runner.launch.image import in_engine, wanted_image
from runner.plugin import Image, Job, JobHandle, JobState
from runner.plugin.config.launch import size_in_bytes

_INSPECT_RETRIES = 10


class ComposeLauncher:
    """Renders a Compose project in memory, and pipes it to `docker compose up`."""

    def __init__(self, spec: Compose) -> None:
        self._spec = spec

    def check(self, job: Job) -> list[str]:
        if not self._spec.host_network:
            containers.refuse_loopback_endpoint(job, "Set launch.compose.host_network = true.")
        containers.require_file_systems(job)
        created = self._writable_paths(job)
        if missing := [path for path in self._mounts(job) if path not in created and not os.path.exists(path)]:
            raise UserError(f"{missing[0]} does not exist, so it cannot be mounted.")
        return [*containers.credential_notes(job), *containers.shared_memory_notes(job)]

    def nodes_alone_see(self, uri: str) -> bool:
        return False

    def render(self, job: Job, kept: Image | None) -> str:
        return containers.as_yaml(self._project(job, kept or wanted_image(job.manifest.launch), _default_handle()))

    def prepare(self, job: Job, kept: Image | None) -> tuple[JobHandle, Image | None]:
        engine = _engine()
        compose_version()
        rootless = any("rootless" in option for option in engine["SecurityOptions"] or [])
        # A rootless engine maps its root to the calling user.
        handle = (
            _default_handle()
            | {"engine": engine["ID"], "cores": engine["NCPU"]}
            | ({"user": "0:0", "groups": []} if rootless else {})
        )
        return handle, in_engine(job.manifest.launch, kept)

    def submit(self, job: Job, handle: JobHandle, image: Image | None, *, detach: bool) -> None:
        assert image
        for path in self._writable_paths(job):
            os.makedirs(path, exist_ok=True)
        project = containers.as_yaml(self._project(job, image, handle)).encode()
        try:
            # COMPOSE_PROJECT_NAME would override the name in the file.
            options = ("--env-file", os.devnull, "--project-name", job.name, "--file", "-")
            docker("compose", *options, "up", "--detach", stdin=project)
        except DockerError as error:
            self.remove(handle)
            if "could not select device driver" in str(error):
                raise UserError("Docker cannot provide GPUs here: install the NVIDIA Container Toolkit.") from error
            raise

    def interrupt(self) -> bool:
        return False

    def inspect(self, handle: JobHandle) -> JobState | None:
        found = self._containers(handle)
        if not found:
            return JobState(False, "Its containers are gone.", exists=False)
        states = [container["State"] for container in found]
        reasons = [_exit_reason(container) for container in found if container["State"]["Status"] in ("exited", "dead")]
        alive = any(state["Status"] in ("created", "running", "paused", "restarting") for state in states)
        return JobState(alive, " ".join(filter(None, reasons)))

    def release(self, handle: JobHandle) -> None:
        self.remove(handle)

    def remove(self, handle: JobHandle) -> None:
        if self._containers(handle) or docker("network", "ls", "--quiet", "--filter", _label(handle)):
            docker("compose", "--env-file", os.devnull, "--project-name", handle["id"], "down")

    def _containers(self, handle: JobHandle) -> list[dict[str, Any]]:
        if _engine()["ID"] != handle["engine"]:
            raise Unreachable("The run's containers are in another Docker engine.")

        def inspected() -> list[dict[str, Any]]:
            ids = docker("ps", "--all", "--quiet", "--filter", _label(handle)).split()
            return json.loads(docker("inspect", *ids)) if ids else []

        for _ in range(_INSPECT_RETRIES):
            # A container may be removed between the two calls.
            with contextlib.suppress(DockerError):
                return inspected()
        try:
            return inspected()
        except DockerError as error:
            raise Unreachable(str(error)) from error

    def _mounts(self, job: Job) -> dict[str, bool]:
        """Return the paths to bind-mount, each mapped to whether it is read-only."""
        declared = {mount.path: mount.read_only for mount in job.manifest.launch.mounts}
        needed = {uri: True for _, uri in containers.required_locations(job) if uri[0] == "/"}
        return declared | needed | dict.fromkeys(self._writable_paths(job), False)

    def _writable_paths(self, job: Job) -> list[str]:
        return [uri for key, uri in containers.required_locations(job) if key in containers.WRITABLE and uri[0] == "/"]

    def _project(self, job: Job, image: Image, handle: JobHandle) -> dict[str, Any]:
        services = {f"node{rank}": self._service(job, rank, image, handle) for rank in range(job.nodes)}
        return {"name": job.name, "services": services}

    def _service(self, job: Job, rank: int, image: Image, handle: JobHandle) -> dict[str, Any]:
        resources, host_network = job.manifest.resources, self._spec.host_network
        variables = {
            **containers.plain_variables(job),
            "RUNNER_NODE_RANK": str(rank),
            "RUNNER_MASTER_ADDR": "127.0.0.1" if host_network else "node0",
            "RUNNER_CPUS": str(resources.cpus or handle["cores"] / job.nodes),
        }
        service: dict[str, Any] = {
            "image": image.for_engine,
            "pull_policy": "never",
            "entrypoint": containers.JOB_COMMAND,
            "command": [escape_dollars(argument) for argument in job.arguments],
            "user": handle["user"],
            "group_add": handle["groups"],
            # A name without a value is taken from the environment of `docker compose`.
            "environment": {k: escape_dollars(v) for k, v in variables.items()}
            | dict.fromkeys(containers.secret_names(job)),
            "volumes": [
                {
                    "type": "bind",
                    "source": escape_dollars(os.path.realpath(path)),
                    "target": escape_dollars(path),
                    "read_only": read_only,
                    # Without this, Compose joins source and target with colons, which a path may contain.
                    "bind": {"create_host_path": False},
                }
                for path, read_only in self._mounts(job).items()
            ],
            "shm_size": size_in_bytes(resources.shared_memory_in_limit),
            "stop_grace_period": f"{containers.stop_seconds(job)}s",
        }
        if host_network or job.nodes == 1:
            # A Docker engine can allocate only about 30 networks, and a single node does not need its own.
            service["network_mode"] = "host" if host_network else "bridge"
        if resources.cpus:
            service["cpus"] = resources.cpus
        if resources.memory:
            service["mem_limit"] = service["memswap_limit"] = size_in_bytes(resources.memory)
        if gpus := resources.gpu_count(job.manifest):
            # All nodes share one machine, so requesting only a count would give each node the same GPUs.
            ids = [str(number) for number in range(rank * gpus, (rank + 1) * gpus)]
            devices = [{"driver": "nvidia", "device_ids": ids, "capabilities": ["gpu"]}]
            service["deploy"] = {"resources": {"reservations": {"devices": devices}}}
        return service


def _default_handle() -> JobHandle:
    groups = [str(group) for group in os.getgroups()]
    return {"user": f"{os.getuid()}:{os.getgid()}", "groups": groups, "cores": os.cpu_count() or 1}


def _engine() -> dict[str, Any]:
    # `docker info` prints its template even when no engine answers, so first run a command that fails.
    docker("version", "--format", "{{.Server.Version}}")
    return json.loads(docker("info", "--format", "{{json .}}"))


def _label(handle: JobHandle) -> str:
    return f"label=com.docker.compose.project={handle['id']}"


def _exit_reason(container: dict[str, Any]) -> str:
    node, state = container["Config"]["Labels"]["com.docker.compose.service"], container["State"]
    if state["OOMKilled"]:
        return f"The container {node} ran out of memory: raise resources.memory."
    if not state["ExitCode"]:
        return ""
    detail = state["Error"]
    # The container may be gone by now, and some logging drivers cannot be read.
    with contextlib.suppress(DockerError):
        detail = detail or docker("logs", "--tail", "1", container["Id"], with_errors=True)
    return f"The container {node} ended with code {state['ExitCode']}{f': {detail}' if detail else '.'}"
