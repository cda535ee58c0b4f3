"""Images, as a viewer shows them: upright, in 8-bit sRGB, and on white where they are transparent."""

import contextlib
import io
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError
from torch import Tensor

from runner.errors import Unreadable
from runner.media.files import File, reader_version
from runner.media.formats import image_formats

MAX_PIXELS = 1 << 28
_TOO_LARGE = f"has more than {MAX_PIXELS:,} pixels"
_FIRST_VERSION_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")
_PILLOWS_TEXT_LIMIT = PngImagePlugin.MAX_TEXT_CHUNK
_BAD_FILE = (OSError, ValueError, SyntaxError, EOFError, IndexError, NotImplementedError, struct.error)

# Pillow's own limit is below what a phone takes. Ours is checked in its place.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS


def read_image(file: File) -> Image.Image:
    """Of an animation, the first frame."""
    data, version = file.read(), reader_version(file)
    with decoding_errors():
        return as_displayed(open_image(data, version), version)


def open_image(data: bytes, version: int) -> Image.Image:
    # Image editors and generators store megabytes of text in a PNG.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY if version > 1 else _PILLOWS_TEXT_LIMIT
    picture = Image.open(io.BytesIO(data), formats=image_formats() if version > 1 else _FIRST_VERSION_FORMATS)
    if picture.width * picture.height > MAX_PIXELS:
        raise Unreadable(_TOO_LARGE)
    return picture


@contextlib.contextmanager
def decoding_errors() -> Iterator[None]:
    """Turns Pillow's errors into `Unreadable`."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise Unreadable(_TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise Unreadable("is no image in a format that Pillow reads") from error
    except (*_BAD_FILE, ImageCms.PyCMSError) as error:
        if "MAX_TEXT" in str(error):
            raise Unreadable("has too much metadata. Strip that, as with: exiftool -all= FILE") from error
        raise Unreadable(f"cannot be decoded as an image ({error})") from error


def as_displayed(picture: Any, version: int) -> Image.Image:
    picture = ImageOps.exif_transpose(picture)
    profile = picture.info.get("icc_profile")
    if picture.mode.startswith(("I", "F")):
        # Pillow would clip these at 255.
        levels = np.asarray(picture, np.float32) * (255 if picture.mode == "F" else 1 / 257)
        picture = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    mode = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(picture.mode, "RGB")
    if profile and (version > 1 or mode == "CMYK") and (transform := _to_srgb(profile, mode)):
        alpha = picture.convert("RGBA").getchannel("A") if picture.has_transparency_data else None
        picture = transform.apply((picture.convert("RGBA") if alpha else picture).convert(mode))
        if alpha:
            picture.putalpha(alpha)
    return on_white(picture)


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> Any:
    """None for sRGB itself, and for a profile that is corrupt or does not fit the pixels, which viewers ignore too."""
    try:
        stated = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(stated).startswith(("sRGB IEC", "sRGB built-in")):
            return None
        return ImageCms.buildTransform(stated, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        if mode == "CMYK":
            raise
        return None


def on_white(picture: Image.Image) -> Image.Image:
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def cover(
    picture: Image.Image,
    size: tuple[int, int],
    resample: Image.Resampling = Image.Resampling.BICUBIC,
) -> Image.Image:
    """Scale it, with antialiasing, until it covers (width, height), and crop the rest."""
    return ImageOps.fit(picture, size, resample)


def as_tensor(picture: Image.Image) -> Tensor:
    """[3, height, width], uint8."""
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)
