"""Finds files that are shorter than their headers say. The libraries read what is there, and raise nothing."""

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
"""What programs that write to a pipe put in place of a size."""
_STATE_A_DURATION = ("matroska,webm", "flv", "mxf", "rm", "ivf", "wv", "tta", "ape", "asf")
"""FFmpeg estimates the duration of most other formats from what is there."""
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_SLACK_SECONDS = 0.05


def cut_short(detail: str) -> Unreadable:
    return Unreadable(f"is truncated: {detail}. Download or copy it again")


def require_complete_audio(sound: Any, data: bytes, frames: int) -> None:
    """Of a `soundfile.SoundFile` from which so many frames were read. libsndfile's log has the header's figures."""
    log, stated = sound.extra_info, sound.frames
    _require_size(_stated_size(sound.format.lower(), data), data)
    for size, found in ((int(size), int(found)) for size, found in _STATED_AND_FOUND.findall(log)):
        if any(size in unset for unset in _UNSET_SIZES):
            return
        # An odd size is padded, which some writers forget.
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
    """In bytes, for the containers whose stated size neither library passes on. Otherwise 0."""
    if container == "asf" and (start := data.find(_ASF_FILE_PROPERTIES, 0, 1 << 20)) >= 0:
        return int.from_bytes(data[start + 40 : start + 48], "little")
    if container == "avi":
        size = int.from_bytes(data[4:8], "little")
        return 0 if any(size in unset for unset in _UNSET_SIZES) else size
    if container == "ogg" and (start := data.rfind(b"OggS\0")) >= 0:
        # Only each page states a size: its header of 27 bytes ends with the count of the segment sizes that follow.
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
    """Without a Xing or Info frame, which follows any ID3 tag, the length is a guess from the bit rate."""
    start = 10 + sum(byte << 7 * n for n, byte in enumerate(data[9:5:-1])) if data.startswith(b"ID3") else 0
    return re.search(b"Xing|Info", data[start : start + 64]) is not None


class PacketCheck:
    """Is shown all packets of a PyAV container, of every stream, and then compares them with the header."""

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
        name, seconds = self._container.format.name, (self._container.duration or 0) / 1e6
        indexed = max((entry.pos + entry.size for entry in stream.index_entries if name != "asf"), default=0)
        _require_size(max(indexed, _stated_size(name, self._data)), self._data)
        if name in _STATE_A_DURATION and seconds - self._end > self._longest_gap + _SLACK_SECONDS:
            raise cut_short(f"its header states {seconds:.2f} s, and it has {self._end:.2f} s")
