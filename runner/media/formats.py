"""Which media formats the installed Pillow, libsndfile and FFmpeg read. Each library is imported on first use."""

from __future__ import annotations

import re
from functools import cache

from runner.media.files import SUFFIXES

_NOT_DECODED_BY_PILLOW = frozenset(("EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"))
"""It only recognises these, or hands them to another program."""
_PLAYLISTS = frozenset(("hls", "dash", "concat", "imf", "sdp", "avisynth", "vapoursynth", "webm_dash_manifest"))
_TEXT_AS_VIDEO = frozenset(("tty", "bin", "xbin", "adf", "idf", "ffmetadata", "data"))
_NO_CLIP = re.compile(r"subtitle|lyrics|caption|piped |image2|\bICO\b|FITS|Flexible Image|AVIF|WebP|JPEG ?XL", re.I)

ANIMATED_IMAGES = ("PNG", "WEBP", "AVIF")
"""Pillow's formats that are read as video where they have several frames. FFmpeg reads GIF."""


@cache
def image_formats() -> tuple[str, ...]:
    """As `PIL.Image.open` takes them."""
    from PIL import Image

    Image.init()
    return tuple(name for name in Image.ID if name not in _NOT_DECODED_BY_PILLOW)


@cache
def _ffmpeg_formats() -> tuple[list[str], frozenset[str]]:
    """The demuxers of self-contained clips, and all extensions of such clips."""
    import av

    demuxers, extensions = [], set()
    for name in sorted(av.formats_available - _PLAYLISTS - _TEXT_AS_VIDEO):
        # Many demuxers go by the contents, and only their muxer names an extension.
        for mode in ("r", "w"):
            try:
                found = av.ContainerFormat(name, mode)
            except ValueError:
                continue
            if not (found.no_file or _NO_CLIP.search(found.long_name or "")):
                demuxers += [name] * (mode == "r")
                extensions |= found.extensions
    return demuxers, frozenset(extensions)


def demuxers() -> str:
    """For FFmpeg's `format_whitelist`. Left to itself it would also take a playlist, and fetch whatever that names."""
    return ",".join(_ffmpeg_formats()[0])


@cache
def _image_extensions(formats: tuple[str, ...]) -> frozenset[str]:
    from PIL import Image

    return frozenset(ending[1:] for ending, name in Image.registered_extensions().items() if name in formats)


@cache
def _sound_extensions() -> frozenset[str]:
    import soundfile

    return frozenset(name.lower() for name in soundfile.available_formats() if name != "RAW")


@cache
def may_hold(kind: str, extension: str) -> bool:
    """Whether a file with this extension may be of this kind. For a container, only decoding tells."""
    if extension in SUFFIXES[kind] or kind == "array":
        return extension in SUFFIXES[kind]
    if extension in _image_extensions((*image_formats(), "MPO")):
        return kind == "image" or (kind == "video" and extension in _image_extensions(ANIMATED_IMAGES))
    if extension in SUFFIXES["audio"] or extension in _sound_extensions():
        return kind == "audio"
    return kind != "image" and extension in _ffmpeg_formats()[1]


def why_not(extension: str, kinds: tuple[str, ...]) -> str:
    """Why a file with this extension is none of these kinds."""
    wanted = " and ".join(f"{kind}s" if kind in ("image", "array") else kind for kind in kinds)
    found = next((kind for kind, usual in SUFFIXES.items() if extension in usual), None)
    if found is None:
        return f"has a format (.{extension}) that cannot be read as {wanted}. Convert it to .{SUFFIXES[kinds[0]][0]}"
    return f"is {'an ' * (found in ('image', 'array'))}{found}, but this model reads {wanted}"
