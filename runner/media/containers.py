"""Opens a file's bytes with FFmpeg, without letting it open any other file or URL."""

import io
from typing import Any

import av

from runner.media.formats import demuxers

_FIRST_VERSION_DEMUXERS = "mov,mp4,matroska,webm,avi,gif,mpegts,mpeg,flv,ogg"


def open_container(data: bytes, version: int) -> Any:
    """Return a PyAV container for the bytes. `version` is the reader version, which decides the accepted formats."""
    options = {"format_whitelist": demuxers() if version > 1 else _FIRST_VERSION_DEMUXERS, "protocol_whitelist": "none"}
    return av.open(io.BytesIO(data), "r", container_options=options, metadata_errors="ignore")
