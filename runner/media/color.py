"""Converts a decoded video frame to 8-bit RGB, with the colors that a video player shows."""

from __future__ import annotations

import threading
from functools import cache
from typing import Any

import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from runner.media.images import on_white

# The code points of ITU-T H.273, which FFmpeg uses.
_UNSPECIFIED, _PQ, _HLG = 2, 16, 18
_TO_BT709 = {
    9: np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32),
    12: np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]], np.float32),
}
"""Matrices that convert linear light to the BT.709 primaries, from BT.2020 (9) and from Display P3 (12)."""
_REFERENCE_WHITE_NITS = 203
"""The luminance of reference white in HDR, according to ITU-R BT.2408."""
_KNEE = 0.75
_GAMMA = 2.4


class _Converter(threading.local):
    """Converts a frame's pixel format, with one single-threaded reformatter per thread.

    PyAV's shared reformatter keeps a thread pool, and a forked loader process hangs when it frees that pool.
    """

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()

    def __call__(self, frame: Any, pixel_format: str, **options: Any) -> NDArray[Any]:
        return self._reformatter.reformat(frame, format=pixel_format, threads=1, **options).to_ndarray()


converted = _Converter()


def to_rgb(frame: Any, width: int) -> Image.Image:
    """Convert a PyAV frame to an RGB image of this width. HDR is tone-mapped, and transparent pixels become white."""
    options: dict[str, Any] = {"width": width, "height": frame.height}
    # Players assume BT.709 for untagged HD video, whereas FFmpeg assumes BT.601.
    if frame.colorspace == _UNSPECIFIED and (frame.width >= 1280 or frame.height > 576):
        options["src_colorspace"] = Colorspace.ITU709
    if frame.color_trc in (_PQ, _HLG) or frame.color_primaries in _TO_BT709:
        image = _as_sdr(converted(frame, "rgb48le", **options), frame.color_trc, frame.color_primaries)
    else:
        image = Image.fromarray(converted(frame, "rgb24", **options))
    if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
        image.putalpha(Image.fromarray(converted(frame, "rgba", **options)[..., 3]))
    return on_white(image)


def _as_sdr(signal: NDArray[Any], transfer: int, primaries: int) -> Image.Image:
    light = _linear_light(transfer)[signal]
    if primaries in _TO_BT709:
        light = np.einsum("hwc,rc->hwr", light, _TO_BT709[primaries]).clip(min=0)
    if transfer in (_PQ, _HLG):
        # Light above the knee rolls off toward white. All channels are scaled equally, which keeps the hue.
        peak = light.max(2, keepdims=True).clip(min=_KNEE)
        light *= (_KNEE + (1 - _KNEE) * np.tanh((peak - _KNEE) / (1 - _KNEE))) / peak
    return Image.fromarray((255 * light.clip(max=1) ** (1 / _GAMMA)).round().astype(np.uint8))


@cache
def _linear_light(transfer: int) -> NDArray[np.float32]:
    """Return a lookup table from 16-bit values to linear light, with reference white at 1 (ITU-R BT.2100 curves)."""
    signal = np.linspace(0, 1, 1 << 16)
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        nits = 10_000 * ((power - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    elif transfer == _HLG:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = 1000 * scene**1.2
    else:
        nits = _REFERENCE_WHITE_NITS * signal**_GAMMA
    return (nits / _REFERENCE_WHITE_NITS).astype(np.float32)
