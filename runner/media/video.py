"""Video, as a player shows it: upright, with square pixels, at an even rate. Frames are counted, not taken on trust."""

from __future__ import annotations

import io
import itertools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import av
import torch
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc
from PIL import Image, ImageOps
from torch import Tensor

from runner.errors import Skipped, Unreadable
from runner.media.animations import animation_frames, displayed, is_image
from runner.media.color import converted, to_rgb
from runner.media.containers import open_container
from runner.media.files import File, reader_version
from runner.media.images import as_tensor
from runner.media.truncation import PacketCheck

MAX_FRAME_PIXELS = 8192 * 8192
MAX_SECONDS = 4 * 3600
MAX_KEPT_BYTES = 4 << 30
_DECODERS_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
"""FFmpeg's own ignore the alpha channel of a WebM."""

_Frames = Iterator[tuple[float, Callable[[], Image.Image]]]
"""When each frame is shown, and what converts it."""


class Video(NamedTuple):
    frames: Tensor
    """[T, 3, height, width], uint8."""
    rate: float
    source_frames: int
    """How many the file really has."""
    source_seconds: float


def frames_in(seconds: float, rate: float) -> int:
    return max(1, int(seconds * rate + 0.51))


def read_video(
    file: File,
    most: int,
    rate: float | Callable[[float], float] | None = None,
    shape: Callable[[Image.Image], Image.Image] = lambda picture: picture,
) -> Video:
    """Up to `most` frames from the start, each through `shape`. `rate` is the file's, or may depend on that."""
    data, version = file.read(), reader_version(file)
    try:
        if version > 1 and is_image(data):
            times, own_rate = _animation_times(data)
            decoded = _animation(data, times)
        else:
            (times, own_rate), decoded = _times(data, version), _decoded(data, version)
        wanted = rate(own_rate) if callable(rate) else rate or own_rate
        seconds = times[-1] - times[0] + 1 / own_rate
        count = min(most, frames_in(seconds, wanted))
        frames: list[Tensor] = []
        for picture in _at_rate(decoded, wanted, count):
            frames.append(as_tensor(shape(picture)))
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
    """[T, 3, height, width] in uint8, with even sides, as H.264 in MP4, tagged BT.709. `quality` is x264's CRF."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        # On a CPU with AVX-512, x264's fastest rate control gives bytes that depend on uninitialized memory.
        options = {"crf": str(quality), "threads": "1", "x264-params": "cpu-independent=1"}
        stream = container.add_stream("libx264", Fraction(rate).limit_denominator(1001), options)
        stream.height, stream.width = frames.shape[2:]
        codec = stream.codec_context
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        target: dict[str, Any] = {"dst_colorspace": Colorspace.ITU709, "dst_color_range": ColorRange.MPEG}
        for frame in frames.permute(0, 2, 3, 1).contiguous().numpy():
            planes = av.VideoFrame.from_ndarray(frame, "rgb24").reformat(format="yuv420p", threads=1, **target)
            container.mux(stream.encode(planes))
        container.mux(stream.encode())
    return file.getvalue()


def _stream(container: Any, version: int) -> Any:
    cover = av.stream.Disposition.attached_pic
    streams = [stream for stream in container.streams.video if version == 1 or cover not in stream.disposition]
    if not streams:
        raise Skipped("no video track") if version > 1 and container.streams.audio else Unreadable("holds no video")
    stream = streams[0]
    if stream.codec_context is None or stream.width * stream.height > MAX_FRAME_PIXELS:
        raise Unreadable(f"has an unknown codec, or frames of more than {MAX_FRAME_PIXELS:,} pixels")
    stream.codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
    return stream


def _times(data: bytes, version: int) -> tuple[list[float], float]:
    """When each frame that is really there is shown, and their mean rate. This decodes nothing."""
    with open_container(data, version) as container:
        stream, times, check = _stream(container, version), list[float](), PacketCheck(container, data)
        stated = float(stream.average_rate or stream.guessed_rate or 25)
        for packet in container.demux():
            check.add(packet)
            if packet.stream is stream and packet.size and not (packet.is_corrupt or packet.is_discard):
                times.append(len(times) / stated if packet.pts is None else float(packet.pts * packet.time_base))
                _require_short(abs(times[-1] - times[0]))
        if version > 1:
            check.require_whole(stream)
    if not times:
        raise Unreadable("holds no frame")
    times.sort()
    mean = (len(times) - 1) / (times[-1] - times[0]) if times[-1] > times[0] else stated
    # Containers round times, so an even rate is taken as stated.
    return times, stated if abs(mean / stated - 1) < 0.02 else mean


def _require_short(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise Unreadable(f"is longer than {MAX_SECONDS // 3600} hours")


def _animation_times(data: bytes) -> tuple[list[float], float]:
    ends, size = [0.0], 0
    for seconds, frame in animation_frames(data):
        ends.append(ends[-1] + seconds)
        _require_short(ends[-1])
        # Pillow gives a frame's duration only by decoding it.
        if (size := size + 3 * frame.width * frame.height) > MAX_KEPT_BYTES:
            raise Unreadable(f"would take more than {MAX_KEPT_BYTES >> 30} GiB as frames")
    return ends[:-1], (len(ends) - 2) / ends[-2] if len(ends) > 2 else 1 / ends[-1]


def _animation(data: bytes, times: Sequence[float]) -> _Frames:
    for time, (_, frame) in zip(times, animation_frames(data), strict=True):
        yield time, displayed(frame).copy


def _decoded(data: bytes, version: int) -> _Frames:
    with open_container(data, version) as container:
        stream = _stream(container, version)
        stretch, stated = stream.sample_aspect_ratio or Fraction(1), float(stream.average_rate or 25)
        decoder = stream.codec_context
        has_alpha = "1" in (stream.metadata.get("alpha_mode"), stream.metadata.get("ALPHA_MODE"))
        if version > 1 and has_alpha and decoder.name in _DECODERS_WITH_ALPHA:
            decoder = av.CodecContext.create(_DECODERS_WITH_ALPHA[decoder.name], "r")
            decoder.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        # A decoder may outlive this function, and its threads would not survive a fork.
        decoder.thread_count = 1
        packets = (packet for packet in container.demux(stream) if not packet.is_corrupt)
        for number, frame in enumerate(itertools.chain.from_iterable(map(decoder.decode, packets))):
            time = number / stated if frame.pts is None else float(frame.pts * stream.time_base)
            yield time, partial(_upright, frame, stretch, version)


def _at_rate(frames: _Frames, rate: float, count: int) -> Iterator[Image.Image]:
    """For each tick, the frame that is on the screen then."""
    ticks, start, shown = 0, 0.0, None
    for number, (time, frame) in enumerate(frames):
        start = start if number else time
        while shown and ticks < count and ticks / rate < time - start - 0.002:
            yield shown()
            ticks += 1
        if ticks == count:
            return
        shown = frame
    while shown and ticks < count:
        yield shown()
        ticks += 1


def _upright(frame: Any, stretch: Fraction, version: int) -> Image.Image:
    width = max(1, round(frame.width * min(4, stretch)))
    if version == 1:
        return Image.fromarray(converted(frame, "rgb24", width=width)).rotate(frame.rotation, expand=True)
    picture = to_rgb(frame, width)
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return picture
    # It takes (x, y) to (a x + c y, b x + d y). FFmpeg has put its scale into the pixel aspect ratio.
    a, b, _, c, d, *_ = struct.unpack("=9i", bytes(matrix))
    if a * d < b * c:
        picture, a, b = ImageOps.mirror(picture), -a, -b
    angle = math.atan2(b / (math.hypot(b, d) or 1), a / (math.hypot(a, c) or 1))
    return picture.rotate(-round(math.degrees(angle)), expand=True)
