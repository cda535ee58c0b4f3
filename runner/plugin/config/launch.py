"""`[launch]` and `[resources]`: where a run is launched, in which image, and with which resources."""

from __future__ import annotations

import contextlib
import os
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, create_model

from runner.errors import UserError
from runner.plugin.config import registry
from runner.plugin.config.launcher import LauncherSpec
from runner.plugin.config.spec import (
    ConfigErrors,
    LegacyDefault,
    ManifestString,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Spec,
    Uri,
)
from runner.storage import holds_credentials

if TYPE_CHECKING:
    from runner.plugin.config.manifest import Manifest


DEFAULT_BASE_IMAGE = "nvidia/cuda:13.0.2-base-ubuntu24.04"

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASS(WORD|WD|PHRASE)|CREDENTIALS?|(API|ACCESS|PRIVATE|ACCOUNT)KEY|_PWD|CONNECTION_?STRING)(_|\d|$)"
    r"|(^|_)(PAT|KEYS?|PASS|PW|AUTH|AUTHORIZATION|SAS|DSN|COOKIE|BEARER|JWT|SIGNATURE|WEBHOOK)(_|\d|$)",
    re.IGNORECASE,
)
_REFUSED_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|(API|ACCESS|PRIVATE|ACCOUNT)_?KEY)(_|$)", re.IGNORECASE)
_SIZE = re.compile(r"([1-9]\d{0,8})([MGT])(i?)")


def looks_secret(variable: str) -> bool:
    """Whether an environment variable's name suggests that its value is a credential."""
    names_a_file = variable.upper().endswith(("_FILE", "_PATH", "_DIR", "_SOCK"))
    return bool(_REFUSED_NAME.search(variable) or (_SECRET_NAME.search(variable) and not names_a_file))


def size_in_bytes(size: str) -> int:
    if not (match := _SIZE.fullmatch(size)):
        raise ValueError('expected a size such as "512Mi" or "64Gi"')
    return int(match[1]) * (1024 if match[3] else 1000) ** ("MGT".index(match[2]) + 2)


def _size(size: str) -> str:
    size_in_bytes(size)
    return size


def _no_password(url: str) -> str:
    if "@" in url.partition("://")[2].partition("/")[0] and not url.partition("://")[2].startswith("git@"):
        raise ValueError("a URL here must not hold credentials, since it is stored and goes into the image")
    return url


def _package(value: Any) -> Any:
    if isinstance(value, ManifestString) and (value.startswith((".", "/", "~")) or re.fullmatch(r"[^:]*\.whl", value)):
        return os.path.normpath(os.path.join(value.folder, os.path.expanduser(value.replace("\\", "/"))))
    return value


VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Size = Annotated[str, AfterValidator(_size)]
ImageName = Annotated[str, Field(pattern=r"^[a-z0-9][A-Za-z0-9._/:-]*(@sha256:[0-9a-f]{64})?$")]
Package = Annotated[str, BeforeValidator(_package), AfterValidator(_no_password)]


class Resources(Spec):
    """What each node needs. Launchers that start containers reserve this; a local run uses what its machine has."""

    gpus: NonNegativeInt | Literal["auto"] = "auto"
    gpu_memory: Size | None = None
    """The memory of one GPU. `runner check --model` compares with it, and "auto" settings stay within it."""
    peak_tflops: Annotated[PositiveFloat | None, LegacyDefault(None)] = None
    """The peak of one device, for MFU. It is known for A100, H100, H200 and L40S cards in 16-bit precision."""
    cpus: PositiveFloat | None = None
    memory: Size | None = None
    shared_memory: Size = "2Gi"
    """The size of /dev/shm. Its contents count towards `memory`, so it is capped at half of that."""
    disk: Annotated[Size | None, LegacyDefault(None)] = None
    """A pod's ephemeral storage, for downloaded weights and data shards. Only Kubernetes reserves it."""

    @property
    def shared_memory_in_limit(self) -> str:
        """The capped size. Filling a larger /dev/shm would get the container OOM-killed, with no clear error."""
        if self.memory is None or size_in_bytes(self.shared_memory) <= size_in_bytes(self.memory) // 2:
            return self.shared_memory
        return f"{max(1, size_in_bytes(self.memory) >> 21)}Mi"

    def gpu_count(self, manifest: Manifest) -> int:
        usual = manifest.parallel.processes_per_node if manifest.parallel.device == "cuda" else 0
        return usual if self.gpus == "auto" else self.gpus

    def check_gpus(self, manifest: Manifest) -> ConfigErrors:
        gpus, parallel = self.gpu_count(manifest), manifest.parallel
        if gpus and parallel.device == "cpu":
            yield "gpus", f'found {gpus}, which parallel.device = "cpu" would leave idle.'
        elif (gpus or parallel.device == "cuda") and gpus != parallel.processes_per_node:
            yield (
                "gpus",
                f"found {gpus}; expected {parallel.processes_per_node}, as parallel.processes_per_node.",
            )


class Mount(Spec):
    """A host folder that is mounted in the container at the same path."""

    path: Uri
    read_only: bool = True


class Build(Spec):
    """Settings for building the image."""

    network: Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.-]*$")] | None = None
    ca_bundle: Uri | None = None
    index_url: Annotated[str, AfterValidator(_no_password)] | None = None
    platform: Annotated[str, Field(pattern=r"^linux/[a-z0-9/]+$")] | None = None


class _Launch(Spec):
    on: str = "local"
    """The launcher: "local", "compose", "kubernetes" or "slurm". `--on` sets it."""
    max_restarts: NonNegativeInt | Literal["auto"] = "auto"
    """How many times the workers restart from the last checkpoint after a failure. "auto" is 0 locally, else 3."""
    grace_seconds: PositiveInt = 300
    """How long a stopping run may take to finish its step and save."""
    join_minutes: PositiveFloat = 15.0
    """How long the nodes wait for each other."""
    env: dict[VariableName, str] = Field(default_factory=dict)
    """Environment variables for the workers. They are stored, except those that look secret: these count as `secrets`.
    """
    secrets: list[VariableName] = Field(default_factory=list)
    """Names of environment variables that are passed to the workers, never stored, and redacted from logs."""
    forward_credentials: bool = True
    """Whether containers get this environment's credentials for the S3 locations that the run uses."""
    mounts: list[Mount] = Field(default_factory=list)
    hub_cache: Annotated[Uri | None, LegacyDefault(None)] = None
    """Where hub downloads are kept. By default this machine's cache, and on Kubernetes one in the run store."""
    image: ImageName | None = None
    base_image: ImageName = DEFAULT_BASE_IMAGE
    registry: ImageName | None = None
    packages: list[Package] = Field(default_factory=list)
    build: Build = Field(default_factory=Build)

    @property
    def launcher(self) -> LauncherSpec:
        spec = registry.lookup("launcher", self.on)
        return getattr(self, self.on) or spec()

    @property
    def restarts(self) -> int:
        return self.launcher.usual_restarts if self.max_restarts == "auto" else self.max_restarts

    def check_launcher(self, manifest: Manifest) -> ConfigErrors:
        try:
            launcher = self.launcher
            # `runner image` takes this table without a manifest around it.
            yield from launcher.conflicts(manifest) if hasattr(manifest, "parallel") else ()
        except UserError as error:
            yield "on", str(error)

    def check_no_secrets(self, manifest: Manifest) -> ConfigErrors:
        for name, value in self.env.items():
            if _REFUSED_NAME.search(name) or holds_credentials(value):
                yield f"env.{name}", "looks secret, and launch.env is stored. Export it and name it in launch.secrets."

    def check_hub_cache(self, manifest: Manifest) -> ConfigErrors:
        if self.hub_cache and "HF_HUB_CACHE" in self.env:
            yield "hub_cache", "is set, and so is launch.env.HF_HUB_CACHE. Keep one."

    def check_packages(self, manifest: Manifest) -> ConfigErrors:
        if self.packages and self.image:
            yield "packages", "would do nothing, since launch.image is used as it is."
        for package in self.packages:
            from packaging.requirements import InvalidRequirement, Requirement

            try:
                if not package.isprintable():
                    raise InvalidRequirement
                if not package.startswith("/") and Requirement(package).name.lower() == "runner":
                    yield "packages", "must not name runner: the image gets the one that is installed here."
            except InvalidRequirement:
                yield (
                    "packages",
                    f'found {package!r}; expected a requirement such as "einops==0.8", or a path such as "./mine".',
                )


def _launcher_tables() -> dict[str, Any]:
    """Return one optional field for each installed launcher. A table that the manifest omits is not stored."""
    tables = {}
    for name in registry.registered("launcher"):
        # A plugin that cannot be imported is an error only for those who choose it.
        with contextlib.suppress(UserError):
            tables[name] = (Annotated[registry.lookup("launcher", name) | None, LegacyDefault(None)], None)
    return tables


if TYPE_CHECKING:
    Launch = _Launch
else:
    Launch = create_model("Launch", __base__=_Launch, __module__=__name__, **_launcher_tables())
