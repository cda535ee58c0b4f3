"""The manifest of a script job, which runs the user's own program in place of runner's training loop."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from runner.errors import UserError
from runner.plugin.config.launch import Launch, Resources
from runner.plugin.config.manifest import Manifest
from runner.plugin.config.spec import ConfigErrors, Operational, PositiveFloat, PositiveInt, Spec, Uri

OptionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")]

# Narrower than `looks_secret`, because options such as --pad_token and --text_key are common.
_SECRET_OPTION = re.compile(
    r"(^|[_.-])((hf|hub|auth|access|api)[_-]?token|(api|access|secret|wandb)[_-]?key|password|passwd|secret)$",
    re.IGNORECASE,
)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}\b")


def _not_for_scripts(key: str, remedy: str) -> str:
    return f'It has no effect on a [script]. {remedy} Remove it, or if it is inherited, add unset = ["{key}"].'


class Script(Spec):
    """`[script]`: the program to run, its arguments, and the folder that is sent with it."""

    path: Uri
    """The Python file that torchrun starts in each process."""
    args: list[str] = Field(default_factory=list)
    """Its arguments. They are passed exactly as written: nothing is expanded."""
    options: dict[OptionName, str | bool | int | float | list[str | int | float]] = Field(default_factory=dict)
    """More arguments, which `--set` and `[sweep]` can change one by one. `lr = 0.1` is passed as `--lr=0.1`."""
    output_option: OptionName | None = None
    """The name of an option that receives the output folder, such as "output_dir"."""
    folder: Uri | None = None
    """The folder that is sent with the job, and is the script's working directory. By default the script's own."""
    exclude: list[str] = Field(default_factory=list)
    """Patterns of files and subfolders that are not sent, such as "data" or "*.ckpt"."""
    include: list[str] = Field(default_factory=list)
    """Patterns of files and subfolders that are sent although they would be left out, such as ".config"."""
    quiet_seconds: Operational[PositiveFloat] = 10.0
    """With an object store: how long a checkpoint must stay unchanged before it is uploaded."""
    upload_seconds: Operational[PositiveInt] = 120
    """With an object store: the time that a stopping node gets for its last upload, after `launch.grace_seconds`."""

    @property
    def root(self) -> str:
        """The folder that is sent with the job."""
        return self.folder or os.path.dirname(self.path)

    @property
    def relative_path(self) -> str:
        """The script's path within `root`."""
        return os.path.relpath(self.path, self.root)

    def arguments(self, output_folder: str) -> list[str]:
        """Return the script's arguments: `args`, then `options`, then `output_option`."""
        found = list(self.args)
        for name, value in self.options.items():
            if isinstance(value, list):
                found += [f"--{name}", *map(str, value)]
            else:
                found.append(f"--{name}={str(value).lower() if isinstance(value, bool) else value}")
        return [*found, *([f"--{self.output_option}={output_folder}"] if self.output_option else [])]

    def check_path(self, manifest: Manifest) -> ConfigErrors:
        if "://" in self.root or "://" in self.path:
            yield "path" if "://" in self.path else "folder", "must be on this machine. Download it first."
        elif not self.path.endswith(".py"):
            yield "path", "must be a Python file, ending in .py. Its arguments go in script.args."
        elif self.relative_path.startswith("../"):
            yield "folder", f"found {self.folder}, which does not contain script.path. Name a folder above the script."

    def check_output_option(self, manifest: Manifest) -> ConfigErrors:
        given = {argument.partition("=")[0] for argument in self.args} | {f"--{name}" for name in self.options}
        if self.output_option and f"--{self.output_option}" in given:
            yield "output_option", f"sets --{self.output_option}, which is also among the arguments. Remove it there."

    def check_arguments(self, manifest: Manifest) -> ConfigErrors:
        arguments = self.arguments("")
        for number, argument in enumerate(arguments):
            key = "args" if number < len(self.args) else "options"
            name, equals, value = argument.partition("=")
            if not equals and name.startswith("-"):
                value = "".join(arguments[number + 1 : number + 2])
            is_credential = _SECRET_OPTION.search(name) and len(value) > 5 and not value.startswith("-")
            if "\0" in argument:
                yield key, "holds a NUL character, which no program can receive. Remove it."
            elif is_credential or _HUB_TOKEN.search(argument):
                remedy = "Export it, name it in launch.secrets, and let the script read that variable."
                yield key, f"argument {number + 1} looks like a credential, and arguments are stored. {remedy}"


class ScriptParallel(Spec):
    """`[parallel]` of a script job: the processes that torchrun starts."""

    key_hints: ClassVar[dict[str, str]] = {
        "type": _not_for_scripts("parallel.type", "The script sets up DDP, FSDP or DeepSpeed itself."),
        "sequence": _not_for_scripts("parallel.sequence", "The script divides the work itself."),
        "timeout_minutes": _not_for_scripts("parallel.timeout_minutes", "Give init_process_group a timeout instead."),
    }

    nodes: PositiveInt = 1
    processes_per_node: Annotated[int, Field(ge=1, le=1024)] = 1
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """"cuda" reserves and requires a GPU for each process. "cpu" hides the GPUs from the script."""
    threads: Literal["auto"] | Annotated[int, Field(ge=1, le=1024)] = "auto"
    """The value of OMP_NUM_THREADS. "auto" keeps yours, or else is the process's share of the cores, up to 8."""

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self.nodes * self.processes_per_node


_TRAINING_KEYS = Manifest.model_fields.keys() - {"name", "parallel", "resources", "launch"}
_REMEDIES = {
    "model": "A manifest has either [script], or [model] and [objective].",
    "objective": "A manifest has either [script], or [model] and [objective].",
    "checkpoint": "The script saves its own checkpoints, in $RUNNER_OUTPUT_DIR.",
    "log": "The script can append its metrics to $RUNNER_METRICS_FILE.",
}

if TYPE_CHECKING:
    # Launchers are written against `Manifest`, and a script job has the tables that they read.
    _Base = Manifest
else:

    class _Base(Spec):
        with_values = Manifest.with_values

        def __getattr__(self, name: str) -> Any:
            if name in _TRAINING_KEYS:
                raise UserError(f'This needs the manifest\'s "{name}", which a script job does not have.')
            return super().__getattr__(name)


class ScriptManifest(_Base):
    """A validated manifest with a `[script]`. Reading one of the training tables raises `UserError`."""

    key_hints: ClassVar[dict[str, str]] = {
        key: _not_for_scripts(key, _REMEDIES.get(key, "Pass what the script needs in script.args."))
        for key in _TRAINING_KEYS
    }

    name: Operational[Annotated[str, Field(min_length=1, max_length=200)]]
    """The start of the run's id. By default the file's name."""
    script: Script
    """Runs your own program, in place of `[model]` and `[objective]`. See [Script jobs](scripts.md)."""
    parallel: Operational[ScriptParallel] = Field(default_factory=ScriptParallel)  # type: ignore[assignment]
    resources: Operational[Resources] = Field(default_factory=Resources)
    launch: Operational[Launch] = Field(default_factory=Launch)

    def check_hub_cache(self, manifest: Manifest) -> ConfigErrors:
        if "://" in (self.launch.hub_cache or ""):
            yield "launch.hub_cache", "is in an object store, which a script's libraries cannot use. Name a folder."

    def check_estimates(self, manifest: Manifest) -> ConfigErrors:
        for key, purpose in (("gpu_memory", "memory estimates"), ("peak_tflops", "MFU")):
            if getattr(self.resources, key) is not None:
                yield f"resources.{key}", _not_for_scripts(f"resources.{key}", f"It is only used for {purpose}.")


def manifest_class(table: dict[str, Any]) -> type[Manifest]:
    """Return the class that validates a manifest with these top-level keys."""
    return ScriptManifest if "script" in table else Manifest
