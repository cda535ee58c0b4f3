"""What a tracker is. One is registered under the entry-point group `runner.tracker`."""

from __future__ import annotations

import contextlib
import io
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from runner.plugin.config.manifest import Manifest
from runner.plugin.stored_run import StoredRun

MEDIA_TYPES = {"wav": "audio/wav", "mp4": "video/mp4", "png": "image/png", "gif": "image/gif"}
_TEXT = ("txt", "md", "json", "jsonl")


def kind_of(file_name: str) -> str:
    """One of "audio", "image", "video", "text" and "file"."""
    ending = file_name.rpartition(".")[2]
    return "text" if ending in _TEXT else MEDIA_TYPES.get(ending, "file").partition("/")[0]


_PREVIEW_SIDE = 480


class TrackedSample(NamedTuple):
    file_name: str
    prompt: str
    contents: bytes

    @property
    def name(self) -> str:
        """The same at every step."""
        return f"samples/{self.file_name.partition('.')[0]}"

    @property
    def kind(self) -> str:
        """One of "audio", "image", "video", "text" and "file"."""
        return kind_of(self.file_name)

    @property
    def text(self) -> str:
        return self.contents.decode(errors="replace")

    @contextlib.contextmanager
    def as_file(self) -> Iterator[str]:
        with tempfile.TemporaryDirectory(prefix="runner-") as folder:
            (path := Path(folder, self.file_name)).write_bytes(self.contents)
            yield str(path)

    def as_gif(self) -> bytes:
        """A video, scaled down, for a tracker that plays none."""
        import av

        with av.open(io.BytesIO(self.contents), "r") as video:
            rate, frames = video.streams.video[0].average_rate or 8, []
            for frame in video.decode(video=0):
                frames.append(frame.to_image())
                frames[-1].thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
        gif = io.BytesIO()
        frames[0].save(gif, "GIF", save_all=True, append_images=frames[1:], duration=round(1000 / rate), loop=0)
        return gif.getvalue()


class Tracker(ABC):
    """All attempts of a run go to one run of the tracker. Its module imports the library only in `__init__`."""

    library: ClassVar[str]
    """The module that must be installed."""

    @abstractmethod
    def __init__(self, run: StoredRun, manifest: Manifest) -> None: ...

    @abstractmethod
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def log_samples(self, step: int, samples: Sequence[TrackedSample]) -> None:  # noqa: B027
        """One for each prompt."""

    def restart(self, step: int) -> None:  # noqa: B027
        """What was logged after this step is superseded."""

    def flush(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def close(self, state: str) -> None: ...
