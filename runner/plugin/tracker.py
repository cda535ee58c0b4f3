"""The interface of an experiment tracker, which is registered under the entry-point group `runner.tracker`."""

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
    """Classify a file by its extension, as "audio", "image", "video", "text" or "file"."""
    ending = file_name.rpartition(".")[2]
    return "text" if ending in _TEXT else MEDIA_TYPES.get(ending, "file").partition("/")[0]


_PREVIEW_SIDE = 480


class TrackedSample(NamedTuple):
    """A generated output, as a tracker is given it."""

    file_name: str
    prompt: str
    contents: bytes

    @property
    def name(self) -> str:
        """The name to log it under, which is the same at every step."""
        return f"samples/{self.file_name.partition('.')[0]}"

    @property
    def kind(self) -> str:
        """One of "audio", "image", "video", "text" and "file"."""
        return kind_of(self.file_name)

    @property
    def text(self) -> str:
        """The contents, decoded as UTF-8."""
        return self.contents.decode(errors="replace")

    @contextlib.contextmanager
    def as_file(self) -> Iterator[str]:
        """Yield the path of a temporary file with the contents."""
        with tempfile.TemporaryDirectory(prefix="runner-") as folder:
            (path := Path(folder, self.file_name)).write_bytes(self.contents)
            yield str(path)

    def as_gif(self) -> bytes:
        """Convert a video to a small GIF, for a tracker that cannot play video."""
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
    """Receives a run's metrics and samples. All attempts of a run go to the same run of the tracker.

    Import the tracker's library inside `__init__`, so that listing the trackers does not need it.
    """

    library: ClassVar[str]
    """The module that must be installed."""

    @abstractmethod
    def __init__(self, run: StoredRun, manifest: Manifest) -> None: ...

    @abstractmethod
    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record one step's metrics."""

    def log_samples(self, step: int, samples: Sequence[TrackedSample]) -> None:  # noqa: B027
        """Record one step's samples, one for each prompt."""

    def restart(self, step: int) -> None:  # noqa: B027
        """Note that training resumes from this step, so that anything logged after it is superseded."""

    def flush(self) -> None:  # noqa: B027
        """Send what is buffered."""

    @abstractmethod
    def close(self, state: str) -> None:
        """End this attempt's session. `state` is the attempt's final state, such as "finished"."""
