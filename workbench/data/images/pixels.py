"""From an image's file to upright RGB pixels."""

import io
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

MOST_PIXELS = 64_000_000
MOST_BYTES = 256 * 2**20
# Pillow knows many more, and hands some of them to other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


class BadImage(ValueError):
    """`what` goes on from the image's name, as in "cat.png is missing". The caller knows the row."""

    def __init__(self, what: str, fix: str) -> None:
        super().__init__(what, fix)
        self.what, self.fix = what, fix


def read_image(source: str | bytes) -> bytes:
    if isinstance(source, bytes):
        return source
    path = Path(source)
    try:
        if not path.is_file():
            raise BadImage("is missing", "Check its path.")
        if path.stat().st_size > MOST_BYTES:
            raise BadImage(f"is larger than {MOST_BYTES // 2**20} MiB", "Scale it down.")
        return path.read_bytes()
    except OSError as error:
        raise BadImage(f"can't be read ({error.strerror})", "Check its path and permissions.") from None


def open_image(source: str | bytes) -> Image.Image:
    """Turned as its EXIF data says, and laid on white where it is transparent. Of an animation, the first frame."""
    content = read_image(source)
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=FORMATS)
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        ImageOps.exif_transpose(image, in_place=True)
        return _as_rgb(image)
    except Image.DecompressionBombError:
        raise BadImage(f"has more than {MOST_PIXELS // 10**6} million pixels", "Scale it down.") from None
    except UnidentifiedImageError:
        raise BadImage("is not an image", f"Give one of {', '.join(FORMATS)}.") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise BadImage(f"is broken ({error})", "Replace it.") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # scans use some part of their 16 or 32 bits, and Pillow would clip them to white
        levels = np.nan_to_num(np.asarray(image, np.float32))
        image = Image.fromarray(np.rint((levels - levels.min()) * (255 / (np.ptp(levels) or 1))).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
