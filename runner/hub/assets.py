"""An earlier stage's network that serves as a frozen encoder, such as a tokenizer.

The run keeps a copy in `encoders/`, so that it never needs its parent again. Its assets hold the copy's checksum.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

from runner.errors import UserError
from runner.storage import Location

Assets = dict[str, Any]
"""JSON that is learnt from the data and needed to use the weights: normalisation, voices, pinned encoders.

Every checkpoint holds it, and a later stage inherits it.
"""


KEY = "encoders"


class RunAssets(dict[str, Any]):
    """Assets that know their run's folder, which is no part of what is stored."""

    def __init__(self, assets: Assets, folder: Location) -> None:
        super().__init__(assets)
        self.folder = folder


@dataclass(frozen=True)
class FrozenEncoderCopy:
    run: Location
    checksum: str

    @classmethod
    def all_of(cls, assets: Assets) -> dict[str, FrozenEncoderCopy]:
        if not isinstance(assets, RunAssets):
            return {}
        return {name: cls(assets.folder, checksum) for name, checksum in assets.get(KEY, {}).items()}

    @classmethod
    def write(cls, run: Location, data: bytes) -> FrozenEncoderCopy:
        kept = cls(run, hashlib.sha256(data).hexdigest())
        kept.file.write(data, durable=True)
        return kept

    @property
    def file(self) -> Location:
        return self.run / KEY / f"{self.checksum[:32]}.safetensors"

    def read(self) -> bytes:
        if not self.file.exists() or hashlib.sha256(data := self.file.read()).hexdigest() != self.checksum:
            raise UserError(f"{self.file} is missing or was altered. Its run needs that encoder, so restore it.")
        return data
