"""Opens a file's bytes with FFmpeg, which may then open nothing else."""

import io
from typing import Any

import av

from runner.media.formats import demuxers

_FIRST_VERSION_DEMUXERS = "mov,mp4,matroska,webm,avi,gif,mpegts,mpeg,flv,ogg"


def open_container(data: bytes, version: int) -> Any:
    options = {"format_whitelist": demuxers() if version > 1 else _FIRST_VERSION_DEMUXERS, "protocol_whitelist": "none"}
    return av.open(io.BytesIO(data), "r", container_options=options, metadata_errors="ignore")
