"""Pin the versions of pretrained files, so that a run loads the same weights whenever it resumes or is sampled.

A `source` is either a Hugging Face Hub repository, such as "google-t5/t5-small", or an absolute local path.
"""

from __future__ import annotations

import json
import warnings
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
    """Records the exact version of each pretrained source that a run uses.

    The first request for a source pins it. Later requests, including those after a resume, get the same hub commit, or
    fail if the local files have changed. Most callers need only `folder` or `file`.
    """

    known: dict[str, str]
    """Maps each source to its hub commit, or to a hash of its local files. A run saves this in its assets."""

    _requested: dict[str, str | None] = field(default_factory=dict)
    """The revision that each source was first requested at, to detect conflicting requests."""

    @classmethod
    def of(cls, assets: Mapping[str, Any]) -> PinnedRevisions:
        """Return the pins recorded in a run's assets, as a copy that can be extended."""
        return cls(dict(assets.get("pins", {})))

    def added_to(self, assets: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of `assets` that includes these pins. Sources that are pinned later appear in it too."""
        return {**assets, "pins": self.known}

    def pin(self, source: str, revision: str | None, file: str) -> str | None:
        """Pin `source`, and return the commit hash to load, or None for a local path.

        A hub repository's `revision` (a branch, tag or commit; None for the default branch) is resolved by downloading
        `file` from it. Raise `UserError` if a local path has a revision or has changed since it was pinned, or if one
        repository is requested at two revisions.
        """
        if source.startswith("/"):
            if revision is not None:
                raise UserError(f"{source} is a local path, so it has no revision. Remove that key.")
            found = _hash_of(Path(source))
            if self.known.setdefault(source, found) != found:
                raise UserError(f"{source} has changed since these weights were trained with it. Restore it.")
            return None
        if source not in self.known:
            # The hub's cache stores each file under snapshots/<commit>/, so the path reveals the commit.
            self.known[source] = fetch(source, revision, file).parents[file.count("/")].name
            self._requested[source] = revision
        elif revision not in (None, self.known[source], self._requested.get(source, revision)):
            raise UserError(f'"{source}" is requested at revision {revision} and at a different one. Use only one.')
        return self.known[source]

    def folder(
        self, source: str, revision: str | None = None, subfolder: str = "", file: str = "config.json"
    ) -> PretrainedFolder:
        """Pin `source`, and return the folder that holds one model or tokenizer.

        `subfolder` selects a component of a pipeline, such as "vae", and defaults to the top level. `file` is a small
        file in that folder, which is downloaded to resolve the revision.
        """
        if source.startswith("/"):
            path = str(Path(source, subfolder))
            return PretrainedFolder(path, self.pin(path, revision, file), "", self.known[path])
        commit = self.pin(source, revision, str(Path(subfolder, file)))
        return PretrainedFolder(source, commit, subfolder, f"{commit}/{subfolder}")

    def file(self, source: str, revision: str | None, name: str) -> tuple[Path, str]:
        """Pin `source`, and return the local path of its file `name` and a string that identifies the file's version.

        A hub file is downloaded if necessary. A local `source` may be a folder or the file itself.
        """
        if source.startswith("/"):
            path = Path(source) if Path(source).is_file() else Path(source, name)
            self.pin(str(path), revision, name)
            return path, self.known[str(path)]
        commit = self.pin(source, revision, name)
        return fetch(source, commit, name), f"{commit}/{name}"


@dataclass(frozen=True)
class PretrainedFolder:
    """A pinned hub or local folder with one model or tokenizer, as `save_pretrained` writes it.

    Get one from `PinnedRevisions.folder`. Files are downloaded when they are first needed.
    """

    source: str
    revision: str | None
    subfolder: str = ""
    identity: str = ""
    """Identifies this exact version of the files. Include it in an encoder's identity, which keys its cache."""

    def __str__(self) -> str:
        return str(Path(self.source, self.subfolder))

    def file(self, name: str) -> Path:
        """Return the local path of a file in the folder, downloading it if necessary. Raise `UserError` if absent."""
        if not (path := fetch(self.source, self.revision, str(Path(self.subfolder, name)))).is_file():
            raise UserError(f"{self} has no {name}.")
        return path

    def has(self, name: str) -> bool:
        """Return whether the folder has this file. For a hub folder, this downloads it."""
        try:
            return bool(self.file(name))
        except UserError:
            return False

    def json(self, name: str = "config.json") -> Any:
        """Return the parsed contents of a JSON file in the folder. Raise `UserError` if it is missing or invalid."""
        try:
            return json.loads(self.file(name).read_bytes())
        except ValueError as error:
            raise UserError(f"{self}/{name} is not valid JSON: {error}") from error

    def load(self, kind: Any, **options: Any) -> Any:
        """Return `kind.from_pretrained(...)` for this folder, passing `options` on.

        `kind` is a transformers or diffusers class, such as `AutoTokenizer` or `AutoConfig`. A failure to load raises
        `UserError`.
        """
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        location = {"revision": self.revision, **({"subfolder": self.subfolder} if self.subfolder else {})}
        try:
            with mirrored(self.source, self.revision, self.subfolder), warnings.catch_warnings():
                # diffusers passes huggingface_hub an argument that it has deprecated.
                warnings.filterwarnings("ignore", "The `local_dir_use_symlinks` argument")
                return kind.from_pretrained(self.source, **location, **options)
        except (OSError, ValueError) as error:
            raise UserError(f"{self} cannot be loaded: {str(error).strip().splitlines()[0]}") from error

    def load_model(self, kind: Any, device: torch.device, unneeded: tuple[str, ...] = (), **options: Any) -> Any:
        """Load a model as `load` does, and return it frozen, in eval mode and on `device`.

        This is for frozen encoders: one that does not fit on the GPU is partly offloaded to host memory. Raise
        `UserError` if the files lack any weight, except those whose names end in one of `unneeded`.
        """
        from runner.hub.offload import place_encoder

        model, report = self.load(kind, output_loading_info=True, **options)
        # `from_pretrained` initializes missing weights randomly instead of failing.
        if missing := sorted(key for key in report["missing_keys"] if not key.endswith(unneeded)):
            raise UserError(f"{self} lacks {len(missing)} weights of a {type(model).__name__}, such as {missing[0]}.")
        return place_encoder(model.eval().requires_grad_(False), device)


def fetch(source: str, revision: str | None, file: str) -> Path:
    """Return the local path of `file` in `source`, downloading it if `source` is a hub repository.

    This pins nothing; `PinnedRevisions.file` does. A local `source` may be the file itself, and a local path is not
    checked for existence. A failed download raises `UserError`.
    """
    if source.startswith("/"):
        return Path(source) if Path(source).is_file() else Path(source, file)
    from huggingface_hub import hf_hub_download

    try:
        folder, _, name = file.rpartition("/")
        with mirrored(source, revision, folder, name):
            return Path(hf_hub_download(source, file, revision=revision))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f'"{source}" is not a local path, and downloading its {file} failed: {reason}') from error


def _hash_of(path: Path) -> str:
    """Return a hash of a file, or of the non-hidden files directly inside a folder."""
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    files = [path] if path.is_file() else [f for f in path.iterdir() if f.is_file() and not f.name.startswith(".")]
    return digest({file.name: _checksum(file, file.stat().st_size, file.stat().st_ctime_ns) for file in files})


@cache
def _checksum(file: Path, size: int, changed: int) -> str:
    """Return the file's checksum, cached because one startup pins the same large files several times.

    `size` and `changed` are only part of the cache key, so that a modified file is hashed again.
    """
    return Location.of(file).checksum()
