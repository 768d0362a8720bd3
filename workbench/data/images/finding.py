"""From what a row calls an image to a file on this machine."""

import functools
import os
import posixpath
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from workbench import legacy, paths
from workbench.data.images import files, pixels
from workbench.data.records import BadRow, excerpt

MISSING = "missing image"

Locate = Callable[[str], Path]


def locate(given: str, beside: Locate, fetch: bool) -> str:
    """`beside` finds a path that the data file names. Images that are no files yet are saved as such."""
    if given.startswith("data:"):
        return str(files.keep(files.read(given), _store()))
    if not re.match("https?://", given, re.IGNORECASE):
        return str(beside(given.removeprefix("file://")))
    if not fetch:
        what = f"the image {excerpt(given, 80)} is on the web"
        raise BadRow("image not fetched", what, "To download such images, add --fetch-images.")
    return str(_fetched(given))


def in_folder(folder: Path, root: Path) -> Locate:
    """Paths count from the data file's `folder`, or else from the `root` of its source."""

    confined = functools.cache(lambda: _is_upload(root))

    def find(given: str) -> Path:
        for base in (folder, root):
            for name in (given, given.replace("\\", "/")):
                with suppress(OSError, ValueError, RuntimeError):  # no possible path, or a loop of links
                    path = base / Path(name).expanduser()
                    if confined() and not path.resolve().is_relative_to(root.resolve()):
                        raise _outside(given)
                    if path.is_file():
                        return path.absolute()
        raise _missing(given)

    return find


def in_collection(folder: str, open_member: Callable[[str], IO[bytes]]) -> Locate:
    """For a data file in a `folder` of an archive or of a Hub repository."""

    def find(given: str) -> Path:
        relative = given.replace("\\", "/")
        names = [posixpath.normpath(posixpath.join(base, relative)) for base in dict.fromkeys((folder, ""))]
        inside = [name for name in names if not name.startswith(("/", "../")) and "::" not in name]
        for name in inside:
            try:
                with open_member(name) as member:
                    data = member.read(pixels.MOST_BYTES + 1)
            except (KeyError, FileNotFoundError):
                continue
            except Exception as error:  # a damaged archive or a lost connection, in any of many kinds
                what = f"the image {excerpt(given, 80)} can't be read ({error})"
                raise BadRow("bad image", what, "Get the data again.") from None
            _check_size(len(data), given)
            return files.keep(data, _store())
        raise _missing(given) if inside else _outside(given)

    return find


def _fetched(url: str) -> Path:
    """Each address is downloaded once, so that a run's images can't change under it."""
    import httpx2

    link = _store() / f"{files.digest(url.encode())}.url"
    if link.is_file() and (known := _store() / link.read_text()).is_file():
        return known
    data = bytearray()
    try:
        with httpx2.stream("GET", url, follow_redirects=True, timeout=30) as response:
            response.raise_for_status()
            for piece in response.iter_bytes():
                data += piece
                _check_size(len(data), url)
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        cause = f"status {error.response.status_code}" if isinstance(error, httpx2.HTTPStatusError) else error
        what = f"the image {excerpt(url, 80)} can't be downloaded ({cause})"
        raise BadRow(MISSING, what, "Check the address and the network.") from None
    path = files.keep(bytes(data), _store())
    link.write_text(path.name)
    return path


def _check_size(size: int, given: str) -> None:
    if size > pixels.MOST_BYTES:
        what = f"the image {excerpt(given, 80)} is larger than {pixels.MOST_BYTES >> 20} MiB"
        raise BadRow("bad image", what, "Scale it down.")


def _is_upload(folder: Path) -> bool:
    """Whether it lies among the imported sets, or where the page's server receives files."""
    received = os.environ.get("GRADIO_TEMP_DIR") or Path(tempfile.gettempdir(), "gradio")
    return any(
        folder.resolve().is_relative_to(Path(uploads).resolve()) for uploads in (paths.home() / "datasets", received)
    )


def _store() -> Path:
    return paths.home() / legacy.EXTRACTED_IMAGES


def _missing(given: str) -> BadRow:
    fix = "Give its path from the data file's folder. To upload subfolders, put them in a zip with the data file."
    return BadRow(MISSING, f"the image {excerpt(given, 80)} is missing", fix)


def _outside(given: str) -> BadRow:
    what = f"the image {excerpt(given, 80)} lies outside the data's own folder"
    return BadRow("image outside the folder", what, "Put it beside the data file, and give its path from there.")
