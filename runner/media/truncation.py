"""Detects truncated media files. The decoding libraries read whatever is there, and raise no error."""

from __future__ import annotations

import re
from typing import Any

from runner.errors import Unreadable

_STATED_AND_FOUND = re.compile(
    r"^ *(?:data|SSND|BODY|riff|Data Size|Data length)[ :]+(\d+) \(?should be (\d+)", re.MULTILINE
)
_STATED_FRAMES = re.compile(r"^ *Frames +: (\d+)", re.MULTILINE)
_NIST_FRAMES = re.compile(rb"sample_count -i (\d+)")
_TRUNCATED = re.compile(r"to be (a )?truncated")
_UNSET_SIZES = (range(0x7EFF_0000, 0x8001_0000), range(0xFFFF_0000, 2**64))
"""The placeholder sizes that programs put in a header when they write to a pipe."""
_FORMATS_WITH_DURATION = ("matroska,webm", "flv", "mxf", "rm", "ivf", "wv", "tta", "ape", "asf")
"""The formats whose header states a duration. For most others FFmpeg estimates it from the data that is present."""
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_TOLERANCE_SECONDS = 0.05


def cut_short(detail: str) -> Unreadable:
    """Return the error for a truncated file."""
    return Unreadable(f"is truncated: {detail}. Download or copy it again")


def require_complete_audio(sound: Any, data: bytes, frames: int) -> None:
    """Raise `Unreadable` if an audio file is shorter than its header states.

    `sound` is the `soundfile.SoundFile` from which `frames` frames were read. The header's values are taken from
    libsndfile's log.
    """
    log, stated = sound.extra_info, sound.frames
    _require_size(_stated_size(sound.format.lower(), data), data)
    for size, found in ((int(size), int(found)) for size, found in _STATED_AND_FOUND.findall(log)):
        if any(size in unset for unset in _UNSET_SIZES):
            return
        # A chunk of odd size should end with a padding byte, but some writers omit it.
        if size > found + 1:
            raise cut_short(f"its header states {size:,} bytes, and it has {found:,}")
    if sound.format in ("RF64", "AVR", "MPC2K") and (match := _STATED_FRAMES.search(log)):
        stated = int(match[1])
    elif sound.format == "NIST" and (header := _NIST_FRAMES.search(data[:1024])):
        stated = int(header[1])
    elif sound.format == "MAT5" and (match := re.search(r"Cols : (\d+)(?!.*Cols :)", log, re.DOTALL)):
        stated = int(match[1])
    elif sound.format == "MP3" and not _states_mp3_length(data):
        return
    if frames < stated:
        rate = sound.samplerate
        raise cut_short(f"its header states {stated / rate:.2f} s, and it has {frames / rate:.2f} s")
    if _TRUNCATED.search(log):
        raise cut_short("it is shorter than its header states")


def _require_size(stated: int, data: bytes) -> None:
    if stated > len(data):
        raise cut_short(f"its header states at least {stated:,} bytes, and it has {len(data):,}")


def _stated_size(container: str, data: bytes) -> int:
    """Return the size in bytes that the header states, for containers where neither library exposes it, or else 0."""
    if container == "asf" and (start := data.find(_ASF_FILE_PROPERTIES, 0, 1 << 20)) >= 0:
        return int.from_bytes(data[start + 40 : start + 48], "little")
    if container == "avi":
        size = int.from_bytes(data[4:8], "little")
        return 0 if any(size in unset for unset in _UNSET_SIZES) else size
    if container == "ogg" and (start := data.rfind(b"OggS\0")) >= 0:
        # Ogg states only each page's size. A page's 27-byte header ends with the number of segment sizes that follow.
        segments = sum(data[start + 26 : start + 27])
        return start + 27 + segments + sum(data[start + 27 : start + 27 + segments])
    end = 8
    while container == "caf" and end + 12 <= len(data):
        # A chunk whose size is -1 runs to the end.
        if (size := int.from_bytes(data[end + 4 : end + 12], signed=True)) < 0:
            return 0
        if data[end : end + 4] == b"data":
            return end + 12 + size
        end += 12 + size
    return 0


def _states_mp3_length(data: bytes) -> bool:
    """Whether an MP3 has a Xing or Info frame after any ID3 tag. If not, its length is guessed from the bit rate."""
    start = 10 + sum(byte << 7 * n for n, byte in enumerate(data[9:5:-1])) if data.startswith(b"ID3") else 0
    return re.search(b"Xing|Info", data[start : start + 64]) is not None


class PacketCheck:
    """Compares the packets of a PyAV container with its header. `add` the packets of all streams, then check."""

    def __init__(self, container: Any, data: bytes) -> None:
        self._container, self._data = container, data
        self._end = self._longest_gap = 0.0
        self._latest: dict[int, float] = {}

    def add(self, packet: Any) -> None:
        if (ticks := packet.dts if packet.pts is None else packet.pts) is None or packet.is_corrupt:
            return
        time, number = float(ticks * packet.time_base), packet.stream_index
        # A last packet without a duration may last as long as any other did.
        if not packet.duration:
            self._longest_gap = max(self._longest_gap, time - self._latest.get(number, time))
        self._latest[number] = max(time, self._latest.get(number, time))
        self._end = max(self._end, time + float((packet.duration or 0) * packet.time_base))

    def require_whole(self, stream: Any) -> None:
        """Raise `Unreadable` if the file's size or duration is less than its header or the stream's index states."""
        name, seconds = self._container.format.name, (self._container.duration or 0) / 1e6
        indexed = max((entry.pos + entry.size for entry in stream.index_entries if name != "asf"), default=0)
        _require_size(max(indexed, _stated_size(name, self._data)), self._data)
        if name in _FORMATS_WITH_DURATION and seconds - self._end > self._longest_gap + _TOLERANCE_SECONDS:
            raise cut_short(f"its header states {seconds:.2f} s, and it has {self._end:.2f} s")
