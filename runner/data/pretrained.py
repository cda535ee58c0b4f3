"""Pins pretrained files, so that a run meets the same frozen weights every time that it starts or is sampled."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from runner.errors import UserError
from runner.storage import Location, digest


@dataclass
class Pins:
    known: dict[str, str]
    """By source: a hub repository's commit, or a hash of a local path's files. A run keeps these in its assets."""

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
            self.known[source] = fetch(source, revision, file).parent.name
        return self.known[source]


def fetch(source: str, revision: str | None, file: str) -> Path:
    if source.startswith("/"):
        return Path(source) if Path(source).is_file() else Path(source, file)
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, file, revision=revision))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f'"{source}" is no local path, and the hub did not give its {file}: {reason}') from error


def _hash_of(path: Path) -> str:
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    files = [path] if path.is_file() else [f for f in path.iterdir() if f.is_file() and not f.name.startswith(".")]
    return digest({file.name: Location.of(file).checksum() for file in files})
