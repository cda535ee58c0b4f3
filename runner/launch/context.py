"""The image's build context: the Dockerfile, the pinned requirements, `launch.packages` and the installed runner."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from runner.errors import UserError
from runner.launch.archives import reproducible_tar
from runner.plugin.config.launch import Launch
from runner.shipped import PACKAGE, shipped
from runner.storage import digest

MAX_PACKAGE_BYTES = 256 << 20
_NOT_SOURCE = ("__pycache__", "runs", "build", "dist", "venv", "node_modules")


@dataclass(frozen=True)
class BuildContext:
    """All inputs of `docker build`: file contents by path, build arguments and the target platform."""

    files: dict[str, bytes]
    arguments: dict[str, str]
    platform: str | None

    @classmethod
    def of(cls, launch: Launch) -> BuildContext:
        installed = metadata.distribution("runner")
        info = f"code/runner-{installed.version}.dist-info"
        files = {
            "Dockerfile": shipped("docker/Dockerfile").encode(),
            "ca-bundle.pem": _read(launch.build.ca_bundle, "launch.build.ca_bundle") if launch.build.ca_bundle else b"",
            "dependencies/pins.txt": shipped("requirements.txt").encode(),
            "dependencies/names.txt": _lines(_dependencies(installed)),
            "packages/excluded.txt": b"runner\n",
            **_packages(launch.packages),
            f"{info}/METADATA": _lines(["Metadata-Version: 2.1", "Name: runner", f"Version: {installed.version}"]),
            f"{info}/entry_points.txt": (installed.read_text("entry_points.txt") or "").encode(),
            **{f"code/runner/{name}": file.read_bytes() for name, file in _tree(PACKAGE, ()).items()},
        }
        arguments = {"BASE_IMAGE": launch.base_image, "INDEX_URL": launch.build.index_url or ""}
        return cls(files, arguments, launch.build.platform)

    def tag(self) -> str:
        """Return the image's tag, a hash of all inputs."""
        contents = {name: hashlib.sha256(data).hexdigest() for name, data in self.files.items()}
        return digest([contents, self.arguments, self.platform])[:16]

    def tar(self) -> bytes:
        """Return the files as a tar archive. Times, owners and modes are fixed, so only contents affect caching."""
        return reproducible_tar((name, data, False) for name, data in sorted(self.files.items()))


def _dependencies(installed: metadata.Distribution) -> list[str]:
    required = [line for line in installed.requires or [] if "extra ==" not in line]
    return [*sorted(required), "s3fs"]


def _packages(packages: list[str]) -> dict[str, bytes]:
    """Return the context files for `launch.packages`: copies of the local packages, and the requirements list."""
    files: dict[str, bytes] = {}
    names = []
    for number, package in enumerate(packages):
        path = Path(package)
        if not package.startswith("/"):
            names.append(package)
        elif path.is_dir():
            tree = _tree(path, _NOT_SOURCE)
            if not tree.keys() & {"pyproject.toml", "setup.py"}:
                raise UserError(f"launch.packages: {path} has no pyproject.toml.")
            if broken := [file for file in tree.values() if not file.is_file()]:
                raise UserError(f"launch.packages: {broken[0]} is a broken link or a special file. Remove it.")
            if sum(file.stat().st_size for file in tree.values()) > MAX_PACKAGE_BYTES:
                raise UserError(f"launch.packages: {path} is larger than 256 MiB. Build a wheel, and name that.")
            files |= {f"packages/{number}/{name}": file.read_bytes() for name, file in tree.items()}
            names.append(f"./{number}")
        else:
            files[f"packages/{number}/{path.name}"] = _read(package, "launch.packages")
            names.append(f"./{number}/{path.name}")
    return {**files, "packages/names.txt": _lines(names)}


def linked_folders(launch: Launch) -> list[Path]:
    """Return the links to folders inside `launch.packages`. The image leaves them out, since they may lead to data."""
    roots = (Path(package) for package in launch.packages if package.startswith("/"))
    return [path for root in roots for path in _entries(root, _NOT_SOURCE) if path.is_symlink() and path.is_dir()]


def _tree(root: Path, excluded_at_root: tuple[str, ...]) -> dict[str, Path]:
    """Return the files under `root` by relative path."""
    return {path.relative_to(root).as_posix(): path for path in _entries(root, excluded_at_root) if not path.is_dir()}


def _entries(root: Path, excluded_at_root: tuple[str, ...]) -> Iterator[Path]:
    """Yield the files and folders under `root`. Hidden ones are excluded, which keeps .env and .git out."""
    for folder, folders, names in os.walk(root):
        excluded = ("__pycache__", *(excluded_at_root if folder == str(root) else ()))
        folders[:] = [f for f in folders if f not in excluded and not f.startswith(".") and not f.endswith(".egg-info")]
        yield from (Path(folder, name) for name in (*folders, *names) if not name.startswith("."))


def _read(path: str, key: str) -> bytes:
    if not os.path.isfile(path):
        raise UserError(f"{key}: {path} does not exist.")
    return Path(path).read_bytes()


def _lines(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
