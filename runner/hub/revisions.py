"""Pins pretrained files, so that a run meets the same frozen weights every time that it starts or is sampled."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.errors import UserError
from runner.hub.mirror import mirrored
from runner.storage import Location, digest

if TYPE_CHECKING:
    import torch


@dataclass
class PinnedRevisions:
    known: dict[str, str]
    """By source: a hub repository's commit, or a hash of a local path's files. A run keeps these in its assets."""

    _asked: dict[str, str | None] = field(default_factory=dict)

    @classmethod
    def of(cls, assets: Mapping[str, Any]) -> PinnedRevisions:
        return cls(dict(assets.get("pins", {})))

    def added_to(self, assets: Mapping[str, Any]) -> dict[str, Any]:
        """What is pinned later appears there too."""
        return {**assets, "pins": self.known}

    def pin(self, source: str, revision: str | None, file: str) -> str | None:
        """Fix the source's version, looking for `file` in it. Gives the revision to load; None for a local path."""
        if source.startswith("/"):
            if revision is not None:
                raise UserError(f"{source} is a local path, so it has no revision. Remove that key.")
            found = _hash_of(Path(source))
            if self.known.setdefault(source, found) != found:
                raise UserError(f"{source} has changed since these weights were trained with it. Restore it.")
            return None
        if source not in self.known:
            # The hub's cache keeps each file under its commit.
            self.known[source] = fetch(source, revision, file).parents[file.count("/")].name
            self._asked[source] = revision
        elif revision not in (None, self.known[source], self._asked.get(source, revision)):
            raise UserError(f'"{source}" is asked for at the revision {revision} and at another. Give it only one.')
        return self.known[source]

    def folder(self, source: str, revision: str | None, subfolder: str, file: str = "config.json") -> PretrainedFolder:
        """One part of a repository or folder that holds several."""
        if source.startswith("/"):
            path = str(Path(source, subfolder))
            return PretrainedFolder(path, self.pin(path, revision, file), "", self.known[path])
        commit = self.pin(source, revision, str(Path(subfolder, file)))
        return PretrainedFolder(source, commit, subfolder, f"{commit}/{subfolder}")

    def file(self, source: str, revision: str | None, name: str) -> tuple[Path, str]:
        """One file of a repository or folder, and what identifies it. A local `source` may be that file itself."""
        if source.startswith("/"):
            path = Path(source) if Path(source).is_file() else Path(source, name)
            self.pin(str(path), revision, name)
            return path, self.known[str(path)]
        commit = self.pin(source, revision, name)
        return fetch(source, commit, name), f"{commit}/{name}"


@dataclass(frozen=True)
class PretrainedFolder:
    """As transformers and diffusers save one model or tokenizer."""

    source: str
    revision: str | None
    subfolder: str = ""
    identity: str = ""

    def __str__(self) -> str:
        return str(Path(self.source, self.subfolder))

    def file(self, name: str) -> Path:
        if not (path := fetch(self.source, self.revision, str(Path(self.subfolder, name)))).is_file():
            raise UserError(f"{self} has no {name}.")
        return path

    def has(self, name: str) -> bool:
        try:
            return bool(self.file(name))
        except UserError:
            return False

    def json(self, name: str = "config.json") -> Any:
        try:
            return json.loads(self.file(name).read_bytes())
        except ValueError as error:
            raise UserError(f"{self}/{name} is no JSON: {error}") from error

    def load(self, kind: Any, **options: Any) -> Any:
        """`kind` has `from_pretrained`."""
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        place = {"revision": self.revision, **({"subfolder": self.subfolder} if self.subfolder else {})}
        try:
            with mirrored(self.source, self.revision, self.subfolder):
                return kind.from_pretrained(self.source, **place, **options)
        except (OSError, ValueError) as error:
            raise UserError(f"{self} cannot be loaded: {str(error).strip().splitlines()[0]}") from error

    def load_model(self, kind: Any, device: torch.device, unneeded: tuple[str, ...] = (), **options: Any) -> Any:
        from runner.hub.offload import place_encoder

        model, report = self.load(kind, output_loading_info=True, **options)
        # The libraries fill what a file lacks with random values.
        if missing := sorted(key for key in report["missing_keys"] if not key.endswith(unneeded)):
            raise UserError(f"{self} lacks {len(missing)} weights of a {type(model).__name__}, such as {missing[0]}.")
        return place_encoder(model.eval().requires_grad_(False), device)


def fetch(source: str, revision: str | None, file: str) -> Path:
    if source.startswith("/"):
        return Path(source) if Path(source).is_file() else Path(source, file)
    from huggingface_hub import hf_hub_download

    try:
        folder, _, name = file.rpartition("/")
        with mirrored(source, revision, folder, name):
            return Path(hf_hub_download(source, file, revision=revision))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f'"{source}" is no local path, and the hub did not give its {file}: {reason}') from error


def _hash_of(path: Path) -> str:
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    files = [path] if path.is_file() else [f for f in path.iterdir() if f.is_file() and not f.name.startswith(".")]
    return digest({file.name: _checksum(file, file.stat().st_size, file.stat().st_ctime_ns) for file in files})


@cache
def _checksum(file: Path, size: int, changed: int) -> str:
    """A start pins the same gigabytes several times."""
    return Location.of(file).checksum()
