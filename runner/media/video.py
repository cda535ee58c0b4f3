"""Reads video as a player shows it: upright, with square pixels, at a constant frame rate. Writes H.264.

The frames are counted from the packets, since the count in a file's header may be wrong.
"""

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
from runner.media.files import SUFFIXES, File, reader_version
from runner.media.formats import ANIMATED_IMAGES
from runner.media.images import as_tensor, decoding_errors, open_image
from runner.media.truncation import PacketCheck

MAX_FRAME_PIXELS = 8192 * 8192
MAX_SECONDS = 4 * 3600
MAX_KEPT_BYTES = 4 << 30
_DECODERS_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
"""The decoders to use for a WebM with transparency. FFmpeg's native ones ignore the alpha channel."""

_Frames = Iterator[tuple[float, Callable[[], Image.Image]]]
"""Each frame's timestamp in seconds, with a function that converts the frame to an image."""


class Video(NamedTuple):
    """Decoded frames, with the length of the file that they came from."""

    frames: Tensor
    """The frames, as uint8 of shape [T, 3, height, width]."""
    rate: float
    """The frame rate of `frames`, in frames per second."""
    source_frames: int
    """The number of frames that the file actually contains."""
    source_seconds: float


def frames_in(seconds: float, rate: float) -> int:
    """Return the number of frames that this duration has at this frame rate, which is at least 1."""
    return max(1, int(seconds * rate + 0.51))


def is_video(file: File) -> bool:
    """Whether the file is a video or an animation, and not a still image. A corrupt one is judged by its extension."""
    try:
        with decoding_errors():
            image = open_image(file.read(), version=2)
            return image.format in (*ANIMATED_IMAGES, "GIF") and getattr(image, "is_animated", False)
    except Unreadable:
        return file.name.rpartition(".")[2].lower() not in (*SUFFIXES["image"], "heic", "heif")


def read_video(
    file: File,
    most: int,
    rate: float | Callable[[float], float] | None = None,
    shape: Callable[[Image.Image], Image.Image] = lambda image: image,
    start: int = 0,
) -> Video:
    """Decode up to `most` frames of a video from frame `start` on, and apply the transform `shape` to each.

    `rate` is the frame rate to resample to: a number, a function of the file's own rate, or None to keep that rate.
    """
    data, version = file.read(), reader_version(file)
    try:
        if version > 1 and is_image(data):
            times, source_rate = _animation_times(data)
            decoded = _animation(data, times)
        else:
            (times, source_rate), decoded = _frame_times(data, version), _decode_frames(data, version)
        target_rate = rate(source_rate) if callable(rate) else rate or source_rate
        seconds = times[-1] - times[0] + 1 / source_rate
        count = min(most, frames_in(seconds, target_rate) - start)
        frames: list[Tensor] = []
        for convert in itertools.islice(_resample(decoded, target_rate, start + count), start, None):
            frames.append(as_tensor(shape(convert())))
            if frames[0].nbytes * count > MAX_KEPT_BYTES:
                raise Unreadable(f"would take more than {MAX_KEPT_BYTES >> 30} GiB as frames")
            if frames[-1].shape != frames[0].shape:
                raise Unreadable("changes its frame size partway through")
    except av.FFmpegError as error:
        raise Unreadable(f"cannot be decoded as video ({error.strerror})") from error
    if not frames:
        raise Unreadable("contains no frames")
    return Video(torch.stack(frames), target_rate, len(times), seconds)


def write_video(frames: Tensor, rate: float, quality: int = 14) -> bytes:
    """Encode uint8 frames of shape [T, 3, height, width] as H.264 in MP4, tagged as BT.709.

    The height and width must be even. `quality` is x264's CRF, so lower is better.
    """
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


def _video_stream(container: Any, version: int) -> Any:
    cover_art = av.stream.Disposition.attached_pic
    streams = [stream for stream in container.streams.video if version == 1 or cover_art not in stream.disposition]
    if not streams:
        raise Skipped("no video track") if version > 1 and container.streams.audio else Unreadable("contains no video")
    stream = streams[0]
    if stream.codec_context is None or stream.width * stream.height > MAX_FRAME_PIXELS:
        raise Unreadable(f"has an unknown codec, or frames of more than {MAX_FRAME_PIXELS:,} pixels")
    stream.codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
    return stream


def _frame_times(data: bytes, version: int) -> tuple[list[float], float]:
    """Return the timestamps of the frames that are actually present, and their mean rate, without decoding them."""
    with open_container(data, version) as container:
        stream, times, check = _video_stream(container, version), list[float](), PacketCheck(container, data)
        stated_rate = float(stream.average_rate or stream.guessed_rate or 25)
        for packet in container.demux():
            check.add(packet)
            if packet.stream is stream and packet.size and not (packet.is_corrupt or packet.is_discard):
                times.append(len(times) / stated_rate if packet.pts is None else float(packet.pts * packet.time_base))
                _check_duration(abs(times[-1] - times[0]))
        if version > 1:
            check.require_whole(stream)
    if not times:
        raise Unreadable("contains no frames")
    times.sort()
    mean = (len(times) - 1) / (times[-1] - times[0]) if times[-1] > times[0] else stated_rate
    # Containers round timestamps, so the stated rate is used if the measured one is close to it.
    return times, stated_rate if abs(mean / stated_rate - 1) < 0.02 else mean


def _check_duration(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise Unreadable(f"is longer than {MAX_SECONDS // 3600} hours")


def _animation_times(data: bytes) -> tuple[list[float], float]:
    ends, size = [0.0], 0
    for seconds, frame in animation_frames(data):
        ends.append(ends[-1] + seconds)
        _check_duration(ends[-1])
        # Pillow gives a frame's duration only by decoding it.
        if (size := size + 3 * frame.width * frame.height) > MAX_KEPT_BYTES:
            raise Unreadable(f"would take more than {MAX_KEPT_BYTES >> 30} GiB as frames")
    return ends[:-1], (len(ends) - 2) / ends[-2] if len(ends) > 2 else 1 / ends[-1]


def _animation(data: bytes, times: Sequence[float]) -> _Frames:
    for time, (_, frame) in zip(times, animation_frames(data), strict=True):
        yield time, displayed(frame).copy


def _decode_frames(data: bytes, version: int) -> _Frames:
    with open_container(data, version) as container:
        stream = _video_stream(container, version)
        pixel_aspect, stated_rate = stream.sample_aspect_ratio or Fraction(1), float(stream.average_rate or 25)
        decoder = stream.codec_context
        has_alpha = "1" in (stream.metadata.get("alpha_mode"), stream.metadata.get("ALPHA_MODE"))
        if version > 1 and has_alpha and decoder.name in _DECODERS_WITH_ALPHA:
            decoder = av.CodecContext.create(_DECODERS_WITH_ALPHA[decoder.name], "r")
            decoder.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        # Decode in one thread: the decoder may outlive this function, and its threads would not survive a fork.
        decoder.thread_count = 1
        packets = (packet for packet in container.demux(stream) if not packet.is_corrupt)
        for number, frame in enumerate(itertools.chain.from_iterable(map(decoder.decode, packets))):
            time = number / stated_rate if frame.pts is None else float(frame.pts * stream.time_base)
            yield time, partial(_upright, frame, pixel_aspect, version)


def _resample(frames: _Frames, rate: float, count: int) -> Iterator[Callable[[], Image.Image]]:
    """Resample to a constant frame rate: for each of `count` ticks, yield the frame that is on screen at that time."""
    ticks, start, shown = 0, 0.0, None
    for number, (time, frame) in enumerate(frames):
        start = start if number else time
        while shown and ticks < count and ticks / rate < time - start - 0.002:
            yield shown
            ticks += 1
        if ticks == count:
            return
        shown = frame
    while shown and ticks < count:
        yield shown
        ticks += 1


def _upright(frame: Any, pixel_aspect: Fraction, version: int) -> Image.Image:
    """Convert a frame to an image with square pixels, rotated and mirrored as its display matrix says."""
    width = max(1, round(frame.width * min(4, pixel_aspect)))
    if version == 1:
        return Image.fromarray(converted(frame, "rgb24", width=width)).rotate(frame.rotation, expand=True)
    image = to_rgb(frame, width)
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    # The matrix maps (x, y) to (a x + c y, b x + d y). FFmpeg has already moved its scale into the pixel aspect ratio.
    a, b, _, c, d, *_ = struct.unpack("=9i", bytes(matrix))
    if a * d < b * c:
        image, a, b = ImageOps.mirror(image), -a, -b
    angle = math.atan2(b / (math.hypot(b, d) or 1), a / (math.hypot(a, c) or 1))
    return image.rotate(-round(math.degrees(angle)), expand=True)
