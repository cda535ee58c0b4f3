"""Assets (the metadata saved with a run's weights), and a run's copies of frozen encoders.

A network trained by an earlier stage, such as an image tokenizer, can serve a later stage as a frozen encoder. The
later run copies its weights into its own `encoders/` folder, so that it no longer depends on the parent run, and
records the copy's checksum in its assets.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

from runner.errors import UserError
from runner.storage import Location

Assets = dict[str, Any]
"""JSON metadata that is needed to use the weights: normalization statistics, speaker embeddings, pinned revisions.

Most of it is computed from the training data. Every checkpoint stores it, and a later stage inherits it.
"""


KEY = "encoders"
"""The entry of the assets that maps encoder names to checksums, and the run's subfolder that holds the files."""


class RunAssets(dict[str, Any]):
    """Assets together with the folder of the run they belong to. The folder is not saved in checkpoints."""

    def __init__(self, assets: Assets, folder: Location) -> None:
        super().__init__(assets)
        self.folder = folder


@dataclass(frozen=True)
class FrozenEncoderCopy:
    """A safetensors file in a run's `encoders/` folder, identified by its SHA-256 checksum."""

    run: Location
    checksum: str

    @classmethod
    def all_of(cls, assets: Assets) -> dict[str, FrozenEncoderCopy]:
        """Return the copies that `assets` lists, by encoder name. Assets that belong to no run have none."""
        if not isinstance(assets, RunAssets):
            return {}
        return {name: cls(assets.folder, checksum) for name, checksum in assets.get(KEY, {}).items()}

    @classmethod
    def write(cls, run: Location, data: bytes) -> FrozenEncoderCopy:
        """Save the bytes of a safetensors file in the folder `run`, and return the new copy."""
        copy = cls(run, hashlib.sha256(data).hexdigest())
        copy.file.write(data, durable=True)
        return copy

    @property
    def file(self) -> Location:
        """The location of the file."""
        return self.run / KEY / f"{self.checksum[:32]}.safetensors"

    def read(self) -> bytes:
        """Return the file's bytes. Raise `UserError` if it is missing or does not match the checksum."""
        if not self.file.exists() or hashlib.sha256(data := self.file.read()).hexdigest() != self.checksum:
            raise UserError(f"{self.file} is missing or was altered. The run needs this encoder. Restore the file.")
        return data
