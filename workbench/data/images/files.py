"""Images as files and as data URLs."""

import base64
import hashlib
import io
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workbench.data.images import pixels
from workbench.data.records import BadRow, data_url, image_format

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")


def is_image_name(name: str) -> bool:
    return name.strip().lower().endswith(SUFFIXES)


@contextmanager
def as_bad_row(source: str | bytes) -> Iterator[None]:
    """Name the image in what is wrong with it."""
    try:
        yield
    except pixels.BadImage as bad:
        nameless = isinstance(source, bytes) or re.search(r"^data:|[0-9a-f]{32}\.\w+$", source)
        name = "an image" if nameless else f"the image {Path(str(source)).name}"
        raise BadRow("bad image", f"{name} {bad.what}", bad.fix) from None


def unwrapped(source: str | bytes) -> str | bytes:
    """The bytes of a data URL; any other source as it is."""
    if isinstance(source, bytes) or not source.startswith("data:"):
        return source
    try:
        return base64.b64decode(source.partition(",")[2] + "==")
    except ValueError:
        raise BadRow("bad image", "an image's data URL is not a valid base64", "Encode it again.") from None


def read(source: str | bytes) -> bytes:
    with as_bad_row(source):
        return pixels.read_image(unwrapped(source))


def embedded(source: str | bytes) -> str:
    """The image as a data URL."""
    return data_url(read(source))


def thumbnail(source: str | bytes, side: int) -> tuple[str, tuple[int, int]]:
    """A small copy as a data URL, and the size of the original."""
    with as_bad_row(source):
        image = pixels.open_image(unwrapped(source))
    size, saved = image.size, io.BytesIO()
    image.thumbnail((side, side))
    image.save(saved, "JPEG", quality=88)
    return data_url(saved.getvalue()), size


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def keep(data: bytes, folder: Path) -> Path:
    """Save an image under a name that its content decides."""
    path = folder / f"{digest(data)}.{image_format(data) or 'png'}"
    if not path.is_file() or path.stat().st_size != len(data):
        folder.mkdir(parents=True, exist_ok=True)
        scratch = folder / f".{uuid.uuid4().hex}"
        scratch.write_bytes(data)
        scratch.replace(path)
    return path
