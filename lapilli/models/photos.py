"""Photos as cameras and editors save them, made into the 8-bit RGB that a viewer would show."""

import io
import os
import struct
from contextlib import suppress

import numpy as np

import lapilli as lp
from lapilli.base.extras import needs
from lapilli.base.interrupts import Uninterrupted

with needs("models"):
    from PIL import ExifTags, Image, UnidentifiedImageError

_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1")
_NAMES = "FLIP_LEFT_RIGHT ROTATE_180 FLIP_TOP_BOTTOM TRANSPOSE ROTATE_270 TRANSVERSE ROTATE_90"
_TURNS = {tag: Image.Transpose[name] for tag, name in enumerate(_NAMES.split(), 2)}


def open_photo(source: object) -> Image.Image:
    """From a file's path or a Pillow image, which is left as it is."""
    # Signals wait, or a handler's exception would pass for a damaged file, tag or profile.
    if isinstance(source, Image.Image):
        with Uninterrupted():
            return _decode(source, getattr(source, "filename", "") or "the image")
    if not isinstance(source, str | os.PathLike):
        raise lp.DTypeError(f"an image must be a path or a Pillow image, not {source!r:.60}")
    with open(source, "rb") as file, Uninterrupted():
        return _decode(file, os.fspath(source))


def _decode(source: Image.Image | io.BufferedReader, name: str) -> Image.Image:
    opening = b"" if isinstance(source, Image.Image) else source.peek(12)[:12]
    try:
        image = source if isinstance(source, Image.Image) else Image.open(source)
        if not image.width or not image.height:
            raise ValueError("it has no pixels")
        image.load()
        return _upright(_as_rgb(image), _orientation(image))
    except Image.DecompressionBombError as error:
        raise lp.LimitError(f"{name} is too large to decode: {error}") from None
    except UnidentifiedImageError:
        cause = "is not an image in a format that Pillow reads" if opening else "is empty"
        if opening[4:] in _HEIF_BRANDS:
            cause = "is a HEIC photo, which Pillow does not read; export it as JPEG"
        raise lp.FormatError(f"{name} {cause}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise lp.FormatError(f"{name} is cut or damaged: {error}") from error


def _orientation(image: Image.Image) -> Image.Transpose | None:
    """Pillow's own function writes the other tags back, and fails on any that is odd."""
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):  # a viewer shows it too
        return None


def _upright(image: Image.Image, turn: Image.Transpose | None) -> Image.Image:
    return image if turn is None else image.transpose(turn)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        image = _as_eight_bits(image)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _through_profile(image)
    if image.has_transparency_data:
        # What lies under transparent pixels is arbitrary, and often black.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _as_eight_bits(image: Image.Image) -> Image.Image:
    """Deep greyscale, which Pillow's own conversion would clip to white."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    # A file does not state what is white: take the first of the usual ranges that holds it.
    sixteen_bits = image.mode != "I" or image.format in ("PNG", "PPM")
    ranges = (
        (1, 255, 65535) if image.mode == "F" else (65535,) if sixteen_bits else (255, 65535, 2**31)
    )
    peak = float(values.max())
    white = next((top for top in ranges if peak <= top), peak)
    grey = np.rint(np.clip(values / white, 0, 1) * 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _through_profile(image: Image.Image) -> Image.Image:
    """Ink amounts mean little without their profile. One that cannot be read is passed over."""
    from PIL import ImageCms

    with suppress(ImportError, OSError, ImageCms.PyCMSError):
        profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        screen = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, profile, screen, outputMode="RGB") or image
    return image
