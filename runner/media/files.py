"""TODO(docstring)."""

from __future__ import annotations

from typing import Final, NamedTuple, Protocol


class File(Protocol):
    @property
    def name(self) -> str: ...

    def read(self) -> bytes: ...


def reader_version(file: File) -> int:
    """The `data.reader_version` by which this file is to be decoded."""
    return getattr(file, "reader_version", READER_VERSION)


class LoadedFile(NamedTuple):
    """A file's bytes, which can be sent to another process."""

    name: str
    data: bytes
    reader_version: int

    @classmethod
    def of(cls, file: File) -> LoadedFile:
        return cls(file.name, file.read(), reader_version(file))

    def read(self) -> bytes:
        return self.data


MAX_FILE_BYTES = 4 << 30

SUFFIXES = {
    "audio": ("wav", "flac", "ogg", "opus", "mp3", "aiff"),
    "image": ("jpg", "jpeg", "png", "webp", "bmp", "tif", "tiff", "avif"),
    "video": ("mp4", "mov", "mkv", "webm", "avi", "m4v", "gif"),
    "array": ("npy", "npz", "pt", "pth", "safetensors"),
}
"""The usual extensions of each kind, which also serve as column names. `runner.media.formats` knows the others."""


READER_VERSION: Final = 2
