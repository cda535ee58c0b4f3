"""Packs a script's folder into the archive that travels with its job, through the run store."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import tomli

from runner.data.messages import pluralize
from runner.errors import UserError
from runner.launch.archives import reproducible_tar
from runner.launch.secrets import secrets_in
from runner.manifest.layers import MAX_BYTES as MAX_MANIFEST_BYTES
from runner.manifest.layers import display_path
from runner.plugin.config.script import Script
from runner.runs.run import IDS
from runner.storage import Location

MAX_BYTES = 256 << 20
MAX_FILES = 20_000
_MAX_NAMES_SHOWN = 8
_RUN_MARKS = (IDS, "attempts/1/attempt.json")
_GENERATED = ("__pycache__", "node_modules", "*.pyc", "*.egg-info")
_SECRETS = (
    *("*.env", "*.pem", "*.key", "*.p12", "*.pfx", "id_rsa*", "id_ecdsa*", "id_ed25519*", "kubeconfig"),
    *("credentials", "credentials.json", "secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml"),
)


class _File(NamedTuple):
    path: str
    size: int
    modified: int
    executable: bool


@dataclass(frozen=True)
class PackedFolder:
    """A script's folder as a tar archive. `digest` depends only on the files' names, contents and executable bits."""

    archive: bytes
    digest: str
    notes: list[str]
    """What is sent and what is left out, for the user."""


def pack(script: Script, store: Location) -> PackedFolder:
    """Pack the script's folder. Raise `UserError` as soon as it is known to exceed the limits."""
    if not os.path.isfile(script.path):
        raise UserError(f"script.path: {display_path(script.path)} does not exist.")
    files: list[_File] = []
    left_out: dict[str, list[str]] = {}
    total, shown = 0, display_path(script.root)
    try:
        for entry, path, reason in _walk(script, os.path.realpath(store.uri), script.root, ()):
            if reason:
                left_out.setdefault(reason, []).append(path)
                continue
            stat = entry.stat()
            files.append(_File(path, stat.st_size, stat.st_mtime_ns, bool(stat.st_mode & 0o100)))
            if (total := total + stat.st_size) > MAX_BYTES or len(files) > MAX_FILES:
                raise _too_large(shown, files)
        if script.relative_path not in (file.path for file in files):
            remedy = "Change script.exclude, or add its folder to script.include."
            raise UserError(f"script.path: {script.relative_path} is among the files that are left out. {remedy}")
        archive, digest = _archive(script.root, tuple(files))
    except OSError as error:
        remedy = "Make it readable, or add it to script.exclude."
        raise UserError(f"The script's folder cannot be read: {error}. {remedy}") from error
    count = pluralize(len(files), "file")
    notes = [f"The folder {shown} is sent with the job: {count}, {-(-total // 1024):,} KiB."]
    for reason, paths in left_out.items():
        more = f" and {len(paths) - _MAX_NAMES_SHOWN} more" if len(paths) > _MAX_NAMES_SHOWN else ""
        notes.append(f"  Left out ({reason}): {', '.join(paths[:_MAX_NAMES_SHOWN])}{more}")
    return PackedFolder(archive, digest, notes)


def _walk(
    script: Script, store: str, folder: str, above: tuple[str, ...]
) -> Iterator[tuple[os.DirEntry[str], str, str | None]]:
    """Yield each file, and each folder that is left out, with its relative path and the reason for leaving it out."""
    above = (*above, os.path.realpath(folder))
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path = os.path.relpath(entry.path, script.root)
        reason = _reason_to_leave_out(entry, path, script, store, above)
        if reason is None and entry.is_dir():
            yield from _walk(script, store, entry.path, above)
        else:
            yield entry, path, reason


def _reason_to_leave_out(
    entry: os.DirEntry[str], path: str, script: Script, store: str, above: tuple[str, ...]
) -> str | None:
    if not os.path.isdir(entry) and not os.path.isfile(entry):
        return "broken links and special files"
    if entry.is_dir() and (os.path.realpath(entry) == store or any(Path(entry, m).exists() for m in _RUN_MARKS)):
        return "run stores"
    if entry.is_dir() and os.path.realpath(entry) in above:
        return "circular links"
    if _matches(path, script.include):
        return None
    if _matches(path, script.exclude):
        return "script.exclude"
    if entry.name.startswith("."):
        return "hidden"
    if entry.is_dir() and any(Path(entry, mark).exists() for mark in ("pyvenv.cfg", "conda-meta")):
        return "Python environments"
    if _matches(entry.name, _GENERATED):
        return "generated"
    if entry.is_file() and _matches(entry.name, _SECRETS):
        return "may hold secrets"
    return "manifests" if entry.is_file() and _is_manifest(entry) else None


def _matches(path: str, patterns: Sequence[str]) -> bool:
    """Return whether any pattern matches the relative path, or its last name."""
    names = (path, os.path.basename(path))
    return any(fnmatchcase(name, pattern.removeprefix("./").rstrip("/")) for pattern in patterns for name in names)


def _is_manifest(entry: os.DirEntry[str]) -> bool:
    """Return whether this is a script's manifest, or one with secrets in `[launch]`, which must not be stored."""
    if entry.name.endswith(".toml") and entry.stat().st_size <= MAX_MANIFEST_BYTES:
        with contextlib.suppress(ValueError, RecursionError):
            table = tomli.loads(Path(entry).read_text("utf-8-sig"))
            script = table.get("script")
            script = script or (sweep.get("script") if isinstance(sweep := table.get("sweep"), dict) else None)
            names_a_script = isinstance(script, dict) and ("path" in script or "extends" in table)
            return names_a_script or ("launch" in table and bool(secrets_in(table)))
    return False


def _too_large(folder: str, files: list[_File]) -> UserError:
    by_count, weights = len(files) > MAX_FILES, Counter[str]()
    for file in files:
        weights[file.path.partition("/")[0]] += 1 if by_count else file.size
    largest = weights.most_common(1)[0][0]
    limit = f"{MAX_FILES:,} files" if by_count else f"{MAX_BYTES >> 20} MiB"
    return UserError(
        f'The script\'s folder {folder} holds more than the {limit} that can be sent with a job. Add "{largest}" to '
        "script.exclude, or move the script to a folder of its own. Give data by an absolute path or a URI."
    )


# The runs of a sweep share one archive.
@lru_cache(maxsize=1)
def _archive(root: str, files: tuple[_File, ...]) -> tuple[bytes, str]:
    packed = reproducible_tar((file.path, Path(root, file.path).read_bytes(), file.executable) for file in files)
    return packed, hashlib.sha256(packed).hexdigest()
