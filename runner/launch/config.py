"""The built-in launchers' tables."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field, JsonValue

from runner.plugin import ConfigErrors, LauncherSpec, NonNegativeInt, PositiveInt, Spec

if TYPE_CHECKING:
    from runner.plugin import Launcher, Manifest

ObjectName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$")]
Fragment = dict[str, JsonValue]
"""A piece of a Kubernetes object, under Kubernetes' own key names. The API server checks it, strictly."""


class Local(LauncherSpec):
    def build(self) -> Launcher:
        from runner.launch.local import LocalLauncher

        return LocalLauncher()

    def conflicts(self, manifest: Manifest) -> ConfigErrors:
        if manifest.parallel.nodes > 1:
            ways = "Use --on compose, kubernetes or slurm, or set parallel.processes_per_node."
            yield "/parallel.nodes", f"found {manifest.parallel.nodes}, but a local run has one node. {ways}"


class External(LauncherSpec):
    """For nodes that something else has started, each running `runner job`."""

    usual_restarts = 3

    def build(self) -> Launcher:
        from runner.launch.local import ExternalLauncher

        return ExternalLauncher()


class Compose(LauncherSpec):
    usual_restarts = 3

    host_network: bool = False
    """For a store that listens only on this machine's loopback address."""

    def build(self) -> Launcher:
        from runner.launch.compose import ComposeLauncher

        return ComposeLauncher(self)


class Slurm(LauncherSpec):
    usual_restarts = 3

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    minutes: PositiveInt | None = None
    """The time limit; by default the partition's. Before it the run saves, and its job is queued again."""
    max_requeues: NonNegativeInt = 100
    options: list[Annotated[str, Field(pattern=r"^--[a-z]")]] = Field(default_factory=list)
    """Further ones for sbatch, such as "--constraint=h100"."""

    def build(self) -> Launcher:
        from runner.launch.slurm import SlurmLauncher

        return SlurmLauncher(self)

    def conflicts(self, manifest: Manifest) -> ConfigErrors:
        launch = manifest.launch
        # Slurm may send its signal up to a minute early.
        if self.minutes and 60 * self.minutes <= launch.grace_seconds + 90:
            message = (
                f"found {self.minutes}, which leaves no time beside launch.grace_seconds = {launch.grace_seconds}."
            )
            yield "/launch.slurm.minutes", message
        for option in self.options:
            if option.partition("=")[0] in ("--job-name", "--cluster", "--clusters"):
                yield "/launch.slurm.options", f"found {option}, with which runner could not find its job again."
        if launch.image:
            yield "/launch.image", "would do nothing: Slurm jobs run in the installation that submits them."


class Volume(Spec):
    path: Annotated[str, Field(pattern=r"^/")]
    source: Fragment
    """Such as { persistentVolumeClaim = { claimName = "data" } }."""
    read_only: bool = False


class Kubernetes(LauncherSpec):
    usual_restarts = 3

    context: str | None = None
    namespace: ObjectName | None = None
    service_account: ObjectName | None = None
    node_selector: dict[str, str] = Field(default_factory=dict)
    tolerations: list[Fragment] = Field(default_factory=list)
    priority_class: ObjectName | None = None
    queue: ObjectName | None = None
    """A Kueue LocalQueue."""
    pull_secrets: list[ObjectName] = Field(default_factory=list)
    env_from_secrets: list[ObjectName] = Field(default_factory=list)
    volumes: list[Volume] = Field(default_factory=list)
    user: PositiveInt = 10001
    gpu_resource: str = "nvidia.com/gpu"
    keep_hours: NonNegativeInt = 24
    """How long an ended Job stays in the cluster."""
    pod_patch: Fragment = Field(default_factory=dict)

    def build(self) -> Launcher:
        from runner.launch.kubernetes.launcher import KubernetesLauncher

        return KubernetesLauncher(self)

    def conflicts(self, manifest: Manifest) -> ConfigErrors:
        if manifest.launch.registry is None and manifest.launch.image is None:
            way = "Name a registry that you can push to and the cluster can pull from, or an existing launch.image."
            yield "/launch.registry", f"is missing, and pods must pull their image from somewhere. {way}"
