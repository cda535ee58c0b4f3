"""The `File` protocol that the media readers accept, with the limits and extensions that they share."""

from __future__ import annotations

from typing import Final, NamedTuple, Protocol


class File(Protocol):
    """A named source of bytes, such as a row's file cell or a `Location`."""

    @property
    def name(self) -> str: ...

    def read(self) -> bytes: ...


def reader_version(file: File) -> int:
    """Return the `data.reader_version` whose rules apply to decoding this file."""
    return getattr(file, "reader_version", READER_VERSION)


class LoadedFile(NamedTuple):
    """A file whose bytes are in memory, so that it can be sent to another process."""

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
"""The common extensions of each kind of media, which also serve as column names. `formats.py` knows the others."""


READER_VERSION: Final = 3
"""The latest version of the rules for reading and decoding data. A run keeps the version that it started with."""


def decoding_version(version: int) -> int:
    """Return the first reader version that decodes a row as this one does. Such versions share their cache entries."""
    return min(version, 2)
