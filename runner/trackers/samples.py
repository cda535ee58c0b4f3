"""A run's samples, as trackers get them."""

from __future__ import annotations

import contextlib
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from runner.runs.checkpoints import step_folder
from runner.runs.run import Run
from runner.runs.samples import kind_of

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


def samples_at(run: Run, step: int) -> list[TrackedSample]:
    folder = run.samples / step_folder(step)
    index = (folder / "index.json").read_json() or []
    return [TrackedSample(entry["file"], entry["prompt"], (folder / entry["file"]).read()) for entry in index]
