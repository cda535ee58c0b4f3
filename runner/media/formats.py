"""Which media formats the installed Pillow, libsndfile and FFmpeg can read. Each library is imported on first use."""

from __future__ import annotations

import re
from functools import cache

from runner.media.files import SUFFIXES

_NOT_DECODED_BY_PILLOW = frozenset(("EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"))
"""Formats that Pillow only recognizes, or passes to an external program."""
_PLAYLISTS = frozenset(("hls", "dash", "concat", "imf", "sdp", "avisynth", "vapoursynth", "webm_dash_manifest"))
_TEXT_AS_VIDEO = frozenset(("tty", "bin", "xbin", "adf", "idf", "ffmetadata", "data"))
_NOT_AUDIO_OR_VIDEO = re.compile(
    r"subtitle|lyrics|caption|piped |image2|\bICO\b|FITS|Flexible Image|AVIF|WebP|JPEG ?XL", re.I
)

ANIMATED_IMAGES = ("PNG", "WEBP", "AVIF")
"""The Pillow formats that are read as video if they have several frames. GIF is read by FFmpeg."""


@cache
def image_formats() -> tuple[str, ...]:
    """Return the names of the formats that Pillow decodes, for the `formats` argument of `PIL.Image.open`."""
    from PIL import Image

    Image.init()
    return tuple(name for name in Image.ID if name not in _NOT_DECODED_BY_PILLOW)


@cache
def _ffmpeg_formats() -> tuple[list[str], frozenset[str]]:
    """Return the names of the demuxers for self-contained audio and video files, and those files' extensions."""
    import av

    demuxers, extensions = [], set()
    for name in sorted(av.formats_available - _PLAYLISTS - _TEXT_AS_VIDEO):
        # Many demuxers detect their format by content, so only the matching muxer lists an extension.
        for mode in ("r", "w"):
            try:
                found = av.ContainerFormat(name, mode)
            except ValueError:
                continue
            if not (found.no_file or _NOT_AUDIO_OR_VIDEO.search(found.long_name or "")):
                demuxers += [name] * (mode == "r")
                extensions |= found.extensions
    return demuxers, frozenset(extensions)


def demuxers() -> str:
    """Return FFmpeg's `format_whitelist`. Without it FFmpeg would accept playlists, and fetch whatever they name."""
    return ",".join(_ffmpeg_formats()[0])


@cache
def _image_extensions(formats: tuple[str, ...]) -> frozenset[str]:
    from PIL import Image

    return frozenset(suffix[1:] for suffix, name in Image.registered_extensions().items() if name in formats)


@cache
def _audio_extensions() -> frozenset[str]:
    import soundfile

    return frozenset(name.lower() for name in soundfile.available_formats() if name != "RAW")


@cache
def may_hold(kind: str, extension: str) -> bool:
    """Whether a file with this extension can hold this kind of media. For a container, only decoding can confirm it."""
    if extension in SUFFIXES[kind] or kind == "array":
        return extension in SUFFIXES[kind]
    if extension in _image_extensions((*image_formats(), "MPO")):
        return kind == "image" or (kind == "video" and extension in _image_extensions(ANIMATED_IMAGES))
    if extension in SUFFIXES["audio"] or extension in _audio_extensions():
        return kind == "audio"
    return kind != "image" and extension in _ffmpeg_formats()[1]


def why_not(extension: str, kinds: tuple[str, ...]) -> str:
    """Return a message that explains why a file with this extension is not one of these kinds of media."""
    wanted = " and ".join(f"{kind}s" if kind in ("image", "array") else kind for kind in kinds)
    found = next((kind for kind, usual in SUFFIXES.items() if extension in usual), None)
    if found is None:
        return f"has a format (.{extension}) that cannot be read as {wanted}. Convert it to .{SUFFIXES[kinds[0]][0]}"
    return f"is {'an ' * (found in ('image', 'array'))}{found}, but this model reads {wanted}"
