"""The files that the first release wrote, packed so that they name no real folder and open in any."""

import io
import os
import tarfile
from pathlib import Path

ARCHIVE = Path(__file__).with_name("files.tar.xz")
ROOT = b"{ROOT}"
MODIFIED = 1_700_000_000  # a cache notes when each of its images was last changed
_TEXT = (".json", ".jsonl", ".log", ".md")


def pack(root):
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for path in sorted(path for path in root.rglob("*") if path.is_file()):
            content = _moved(path, path.read_bytes(), bytes(root), ROOT)
            entry = tarfile.TarInfo(str(path.relative_to(root)))
            entry.size, entry.mtime = len(content), MODIFIED
            archive.addfile(entry, io.BytesIO(content))


def unpack(root):
    """`root / "home"` is then the release's WORKBENCH_HOME, beside its `models` and `data`."""
    with tarfile.open(ARCHIVE) as archive:
        for entry in archive:
            path = root / entry.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_moved(path, archive.extractfile(entry).read(), ROOT, bytes(root)))
            os.utime(path, (MODIFIED, MODIFIED))
    return root


def _moved(path, content, old, new):
    if path.suffix not in _TEXT:
        return content
    if path.name not in ("rows.jsonl", "pictures.jsonl"):
        return content.replace(old, new)
    # A cache finds these lines by their offsets, so each keeps its length.
    lines = content.splitlines()
    moved = [line.replace(old, new).rstrip().ljust(len(line)) for line in lines]
    assert list(map(len, moved)) == list(map(len, lines)), "the folder's path is too long"
    return b"".join(line + b"\n" for line in moved)
