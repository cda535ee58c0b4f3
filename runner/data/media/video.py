"""Video, as a player shows it: upright, with square pixels, at an even rate. The header's count is not trusted."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import av
import torch
from PIL import Image
from torch import Tensor

from runner.data.files import File
from runner.data.interfaces import Unreadable
from runner.data.media.pictures import as_tensor

MAX_FRAME_PIXELS = 8192 * 8192
MAX_SECONDS = 4 * 3600
MAX_KEPT_BYTES = 4 << 30
# Left to itself, FFmpeg would also take a playlist, and fetch whatever that names.
_OPTIONS = {"format_whitelist": "mov,mp4,matroska,webm,avi,gif,mpegts,mpeg,flv,ogg"}


class Video(NamedTuple):
    frames: Tensor
    """[T, 3, height, width], uint8."""
    rate: float
    source_frames: int
    """How many the file really has."""
    source_seconds: float


def read_video(
    file: File,
    most: int,
    rate: float | Callable[[float], float] | None = None,
    shape: Callable[[Image.Image], Image.Image] = lambda picture: picture,
) -> Video:
    """Up to `most` frames from the start, each through `shape`. `rate` is the file's, or may depend on that."""
    data = file.read()
    try:
        times, own_rate = _times(data)
        wanted = rate(own_rate) if callable(rate) else rate or own_rate
        seconds = times[-1] - times[0] + 1 / own_rate
        count = min(most, max(1, int(seconds * wanted + 0.51)))
        frames: list[Tensor] = []
        for picture in _at_rate(data, wanted, count, shape):
            frames.append(as_tensor(picture))
            if frames[0].nbytes * count > MAX_KEPT_BYTES:
                raise Unreadable(f"would take more than {MAX_KEPT_BYTES >> 30} GiB as frames")
            if frames[-1].shape != frames[0].shape:
                raise Unreadable("changes its size on the way")
    except av.FFmpegError as error:
        raise Unreadable(f"cannot be decoded as video ({error.strerror})") from error
    if not frames:
        raise Unreadable("holds no frame")
    return Video(torch.stack(frames), wanted, len(times), seconds)


def write_video(frames: Tensor, rate: float, quality: int = 14) -> bytes:
    """[T, 3, height, width] in uint8, with even sides, as H.264 in MP4. `quality` is x264's CRF."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        options = {"crf": str(quality), "threads": "1"}
        stream = container.add_stream("libx264", Fraction(rate).limit_denominator(1001), options)
        stream.height, stream.width = frames.shape[2:]
        for frame in frames.permute(0, 2, 3, 1).contiguous().numpy():
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def _stream(container: Any) -> Any:
    if not container.streams.video:
        raise Unreadable("holds no video")
    stream = container.streams.video[0]
    if stream.codec_context is None or stream.width * stream.height > MAX_FRAME_PIXELS:
        raise Unreadable(f"has an unknown codec, or frames of more than {MAX_FRAME_PIXELS:,} pixels")
    stream.codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
    return stream


def _times(data: bytes) -> tuple[list[float], float]:
    """When each frame that is really there is shown, and their mean rate. This decodes nothing."""
    with av.open(io.BytesIO(data), "r", container_options=_OPTIONS, metadata_errors="ignore") as container:
        stream, times = _stream(container), list[float]()
        stated = float(stream.average_rate or stream.guessed_rate or 25)
        for packet in container.demux(stream):
            if packet.size and not (packet.is_corrupt or packet.is_discard):
                times.append(len(times) / stated if packet.pts is None else float(packet.pts * packet.time_base))
                if abs(times[-1] - times[0]) > MAX_SECONDS:
                    raise Unreadable(f"is longer than {MAX_SECONDS // 3600} hours")
    if not times:
        raise Unreadable("holds no frame")
    times.sort()
    mean = (len(times) - 1) / (times[-1] - times[0]) if times[-1] > times[0] else stated
    # Containers round times, so an even rate is taken as stated.
    return times, stated if abs(mean / stated - 1) < 0.02 else mean


def _at_rate(
    data: bytes, rate: float, count: int, shape: Callable[[Image.Image], Image.Image]
) -> Iterator[Image.Image]:
    """For each tick, the frame that is on the screen then."""
    with av.open(io.BytesIO(data), "r", container_options=_OPTIONS, metadata_errors="ignore") as container:
        stream, ticks, start, shown = _stream(container), 0, 0.0, None
        stretch, stated = stream.sample_aspect_ratio or Fraction(1), float(stream.average_rate or 25)
        packets = (packet for packet in container.demux(stream) if not packet.is_corrupt)
        for number, frame in enumerate(frame for packet in packets for frame in packet.decode()):
            time = number / stated if frame.time is None else frame.time
            start = start if number else time
            while shown and ticks < count and ticks / rate < time - start - 0.002:
                yield shape(_upright(shown, stretch))
                ticks += 1
            if ticks == count:
                return
            shown = frame
        while shown and ticks < count:
            yield shape(_upright(shown, stretch))
            ticks += 1


def _upright(frame: Any, stretch: Fraction) -> Image.Image:
    width = max(1, round(frame.width * min(4, stretch)))
    return frame.to_image(width=width, height=frame.height).rotate(frame.rotation, expand=True)
