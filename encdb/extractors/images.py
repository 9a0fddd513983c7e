"""Image files in, upright 8-bit sRGB pixels out."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from functools import lru_cache
from io import BytesIO
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from encdb.errors import EncdbError, ImageError
from encdb.extras import needs

type ImageSource = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image

MAX_BYTES = 512 << 20
MAX_PIXELS = 1 << 28
THUMBNAIL_SIDE = 320
SIGNATURE_BYTES = 64

_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "GIF": rb"GIF8[79]a",
    "WEBP": rb"RIFF....WEBP",
    "TIFF": rb"II[*+]\x00|MM\x00[*+]",
    "BMP": rb"BM.{12}[\x0c-\x7c]\x00\x00\x00",
    "AVIF": rb"....ftyp(....)*avi[fs]",
    "HEIC": rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)",
}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Bitmaps past this size are decoded one at a time, so that peak memory does not grow with the number of cores.
_HUGE_PIXELS = 1 << 25
_huge_turn = threading.Lock()


class _PixelAllowance:
    """Lifts Pillow's pixel limit to ours while any thread decodes.

    Pillow's refuses a 200-megapixel photo, and it is process-wide, so the application gets its own back afterwards.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._theirs: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._theirs = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = self._theirs and max(self._theirs, MAX_PIXELS)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                Image.MAX_IMAGE_PIXELS = self._theirs


_pixel_allowance = _PixelAllowance()


def image_format(head: bytes) -> str | None:
    """The format that a file's first `SIGNATURE_BYTES` announce. File names play no part."""
    head = head[:SIGNATURE_BYTES]
    return next((name for name, pattern in _SIGNATURES.items() if re.match(pattern, head, re.DOTALL)), None)


def read_image(source: ImageSource) -> bytes:
    """The bytes to store for a path, bytes or a PIL image, which is saved losslessly."""
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            _check_size(os.fstat(file.fileno()).st_size)
            data = file.read() if os.path.isfile(source) else file.read(MAX_BYTES + 1)
    elif isinstance(source, Image.Image):
        data = _encode(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    else:
        raise TypeError(f"an image is a path, bytes or a PIL image, not {type(source).__name__}")
    _check_size(len(data))
    return data


def decode(data: bytes, side: int | None = None) -> Image.Image:
    """The first frame as upright sRGB, with white behind any transparency. Raises `ImageError`.

    With `side`, a large image comes back smaller, which is far quicker, though with no side under `side` pixels.
    The result's `info` holds the original's `width`, `height` and `format` and, where known, `taken` and `camera`.
    """
    with _decoding():
        image = _open(data)
        width, height = image.size
        if side:
            image.draft(None, (side, side))
        with _huge_turn if image.width * image.height > _HUGE_PIXELS else nullcontext():
            image.load()
            turn, facts = _read_exif(image)
            profile = image.info.get("icc_profile")
            image = _flatten(image)
            if side and (factor := min(image.size) // (2 * side)) > 1:
                image = image.reduce(factor)
        image = _to_srgb(image, profile)
        if turn in _UPRIGHT:
            image = image.transpose(_UPRIGHT[turn])
            width, height = (height, width) if turn >= 5 else (width, height)
    image.info = {"width": width, "height": height, "format": image_format(data)}
    image.info.update(facts.items())
    return image


def thumbnail(image: Image.Image) -> bytes:
    """A JPEG of a decoded image, with no side over `THUMBNAIL_SIDE`."""
    small, out = image.copy(), BytesIO()
    small.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.HAMMING)
    small.save(out, "JPEG", quality=80)
    return out.getvalue()


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        with _pixel_allowance:
            yield
    except EncdbError:
        raise
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise ImageError(f"the number of pixels is over the limit of {MAX_PIXELS:,}") from None
    except UnidentifiedImageError:
        raise ImageError("cannot be decoded: its header is damaged or cut short") from None
    except Exception as error:  # Decoders report damage with a dozen types, from SyntaxError to struct.error.
        raise ImageError(f"cannot be decoded: {str(error).strip() or type(error).__name__}") from error


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ImageError(f"{size:,} bytes is over the limit of {MAX_BYTES:,}")


def _check_pixels(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise ImageError(f"{image.width:,} x {image.height:,} pixels is over the limit of {MAX_PIXELS:,}")


def _open(data: bytes) -> Image.Image:
    """Read the header, and no pixels yet."""
    _check_size(len(data))
    kind = image_format(data)
    image: Image.Image
    if kind is None:
        raise ImageError(f"not in a known image format ({', '.join(_SIGNATURES)})" if data else "the file is empty")
    if kind == "HEIC":
        with needs("heic", "reading HEIC"):
            from pillow_heif import HeifImageFile
        image = HeifImageFile(BytesIO(data))
    else:
        image = Image.open(BytesIO(data), formats=[kind])
    _check_pixels(image)
    return image


def _encode(image: Image.Image) -> bytes:
    _check_pixels(image)
    out = BytesIO()
    with _decoding():
        image = ImageOps.exif_transpose(image)
        if image.mode in ("CMYK", "LAB", "F", "I", "I;16L", "I;16B"):
            image.save(out, "TIFF", compression="raw")
        else:
            if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
                image = image.convert("RGBA" if image.has_transparency_data else "RGB")
            image.save(out, "PNG", compress_level=1, exif=image.info.get("exif"))
    return out.getvalue()


def _read_exif(image: Image.Image) -> tuple[int, dict[str, Any]]:
    """The orientation, and the date and camera. Mangled tags are common and cost a photo only those facts."""
    turn, facts = 1, {}
    with suppress(Exception):
        tags = image.getexif()
        turn = int(tags.get(ExifTags.Base.Orientation, 1))
        make, model = (_text(tags.get(tag)) for tag in (ExifTags.Base.Make, ExifTags.Base.Model))
        if make or model:
            repeats_make = model.lower().startswith(make.lower().partition(" ")[0])
            facts["camera"] = model if repeats_make else f"{make} {model}".strip()
        taken = _text(tags.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.DateTimeOriginal))
        year, month, day, hour, minute, second = map(int, re.findall(r"\d+", taken)[:6])
        facts["taken"] = datetime(year, month, day, hour, minute, second).isoformat()
    return turn, facts


def _text(value: object) -> str:
    return value.partition("\0")[0].strip()[:200] if isinstance(value, str) else ""


def _flatten(image: Image.Image) -> Image.Image:
    """An opaque image of 8 bits a channel: L, RGB or CMYK."""
    if image.mode == "F" or image.mode.startswith("I"):
        image = _narrow(image)
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("L" if image.mode == "1" else "RGB")


def _narrow(image: Image.Image) -> Image.Image:
    """Deep or floating-point grey as 8 bits, which `convert` would clip to white or black."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    peak = float(values.max())
    if image.mode == "F" and peak < 2:
        white = 1.0
    elif peak < 1 << 12:  # A sensor's 8 to 12 bits, stored unscaled.
        white = (1 << max(int(peak).bit_length(), 8)) - 1
    else:
        white = max(peak, (1 << 16) - 1)
    grey = np.clip(values * (255 / white) + 0.5, 0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _to_srgb(image: Image.Image, profile: object) -> Image.Image:
    if isinstance(profile, bytes) and image.mode != "L" and (transform := _transform(profile, image.mode)):
        return transform.apply(image)
    return image.convert("RGB")


@lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a profile that is broken or describes another colour space, as viewers do."""
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(BytesIO(profile))
        if not (source.profile.profile_description or "").startswith("sRGB"):
            # Threads share the transform, so it may not keep its cache of the last pixel.
            return ImageCms.buildTransform(
                source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
            )
    return None
