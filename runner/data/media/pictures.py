"""Pictures, as a viewer shows them: upright, in 8-bit RGB, and on white where they are transparent."""

import io
import struct
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from torch import Tensor

from runner.data.files import File
from runner.data.interfaces import Unreadable

MAX_PIXELS = 1 << 28
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")

# Pillow's own limit is below what a phone takes. Ours is checked in its place.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS


def read_picture(file: File) -> Image.Image:
    too_large = f"has more than {MAX_PIXELS:,} pixels"
    data = file.read()
    try:
        picture = Image.open(io.BytesIO(data), formats=_FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise Unreadable(too_large)
        return _in_rgb(ImageOps.exif_transpose(picture))
    except Image.DecompressionBombError as error:
        raise Unreadable(too_large) from error
    except UnidentifiedImageError as error:
        raise Unreadable(f"is no picture in one of {', '.join(_FORMATS)}") from error
    except (OSError, ValueError, SyntaxError, EOFError, struct.error, ImageCms.PyCMSError) as error:
        raise Unreadable(f"cannot be decoded as a picture ({error})") from error


def _in_rgb(picture: Any) -> Image.Image:
    if picture.mode.startswith(("I", "F")):
        # Pillow would clip these at 255.
        levels = np.asarray(picture, np.float32) * (255 if picture.mode == "F" else 1 / 257)
        picture = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        picture = ImageCms.profileToProfile(
            picture, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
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
