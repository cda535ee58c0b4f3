"""The `[launch.NAME]` tables of the built-in launchers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field, JsonValue

from runner.plugin import ConfigErrors, LauncherSpec, NonNegativeInt, PositiveInt, Spec

if TYPE_CHECKING:
    from runner.plugin import Launcher, Manifest

ObjectName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$")]
Fragment = dict[str, JsonValue]
"""Part of a Kubernetes object, with Kubernetes' own key names. The API server validates it in strict mode."""


class Local(LauncherSpec):
    """Runs on this machine, in the current Python environment."""

    def build(self) -> Launcher:
        from runner.launch.local import LocalLauncher

        return LocalLauncher()

    def conflicts(self, manifest: Manifest) -> ConfigErrors:
        if manifest.parallel.nodes > 1:
            hint = "Use --on compose, kubernetes or slurm, or set parallel.processes_per_node."
            yield "/parallel.nodes", f"found {manifest.parallel.nodes}, but a local run has one node. {hint}"


class External(LauncherSpec):
    """For nodes that were started outside runner, each running `runner job`."""

    usual_restarts = 3

    def build(self) -> Launcher:
        from runner.launch.local import ExternalLauncher

        return ExternalLauncher()


class Compose(LauncherSpec):
    """Runs under Docker Compose on one machine, with one container per node."""

    usual_restarts = 3

    host_network: bool = False
    """Use the host's network. Needed for an object store that listens only on this machine's loopback address."""

    def build(self) -> Launcher:
        from runner.launch.compose import ComposeLauncher

        return ComposeLauncher(self)


class Slurm(LauncherSpec):
    """Runs as a Slurm batch job, in the Python environment that submits it."""

    usual_restarts = 3

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    minutes: PositiveInt | None = None
    """The job's time limit, by default the partition's. The run saves shortly before the limit, and is requeued."""
    max_requeues: NonNegativeInt = 100
    """How many times the job may requeue itself after saving on a signal."""
    options: list[Annotated[str, Field(pattern=r"^--[a-z]")]] = Field(default_factory=list)
    """Extra options for sbatch, such as "--constraint=h100"."""

    def build(self) -> Launcher:
        from runner.launch.slurm import SlurmLauncher

        return SlurmLauncher(self)

    def conflicts(self, manifest: Manifest) -> ConfigErrors:
        launch = manifest.launch
        # Slurm may send its signal up to a minute early.
        if self.minutes and 60 * self.minutes <= launch.grace_seconds + 90:
            grace = f"launch.grace_seconds = {launch.grace_seconds}"
            yield "/launch.slurm.minutes", f"found {self.minutes}, which leaves no time to train with {grace}."
        for option in self.options:
            if option.partition("=")[0] in ("--job-name", "--cluster", "--clusters"):
                yield "/launch.slurm.options", f"found {option}, with which runner could not find its job again."
        if launch.image:
            yield "/launch.image", "would do nothing: Slurm jobs run in the installation that submits them."


class Volume(Spec):
    """A Kubernetes volume, mounted at `path` in every pod."""

    path: Annotated[str, Field(pattern=r"^/")]
    source: Fragment
    """A Kubernetes volume source, such as { persistentVolumeClaim = { claimName = "data" } }."""
    read_only: bool = False


class Kubernetes(LauncherSpec):
    """Runs as a Kubernetes Indexed Job, with one pod per node."""

    usual_restarts = 3

    context: str | None = None
    namespace: ObjectName | None = None
    service_account: ObjectName | None = None
    node_selector: dict[str, str] = Field(default_factory=dict)
    tolerations: list[Fragment] = Field(default_factory=list)
    priority_class: ObjectName | None = None
    queue: ObjectName | None = None
    """The Kueue LocalQueue to submit to."""
    pull_secrets: list[ObjectName] = Field(default_factory=list)
    env_from_secrets: list[ObjectName] = Field(default_factory=list)
    volumes: list[Volume] = Field(default_factory=list)
    user: PositiveInt = 10001
    gpu_resource: str = "nvidia.com/gpu"
    keep_hours: NonNegativeInt = 24
    """How long a finished or failed Job stays in the cluster."""
    pod_patch: Fragment = Field(default_factory=dict)
    """Merged into the pod template. Tables merge, lists of named entries merge by name, and other values replace."""

    def build(self) -> Launcher:
        from runner.launch.kubernetes.launcher import KubernetesLauncher

        return KubernetesLauncher(self)

    def conflicts(self, manifest: Manifest) -> ConfigErrors:
        if manifest.launch.registry is None and manifest.launch.image is None:
            hint = "Name a registry that you can push to and the cluster can pull from, or an existing launch.image."
            yield "/launch.registry", f"is missing, and pods must pull their image from somewhere. {hint}"
