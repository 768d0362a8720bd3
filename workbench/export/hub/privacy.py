"""What may leave this machine: local paths are taken out of settings and logs, and the rest is scanned for secrets."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from workbench.data.quality import secrets
from workbench.errors import InputError
from workbench.export.record import check_weights
from workbench.public_names import public_name, without_paths

# A vocabulary holds scraps of everything, so that any rule set finds "secrets" in it.
_VOCABULARIES = {"tokenizer.json", "vocab.json", "merges.txt"}
_EMBEDDED_IMAGE = re.compile(rb"data:image/\w+;base64,[A-Za-z0-9+/=]*")  # and so does base64
_SCANNED_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Outgoing:
    """A file as it will be uploaded."""

    name: str
    content: Path | bytes

    @property
    def size(self) -> int:
        return self.content.stat().st_size if isinstance(self.content, Path) else len(self.content)

    def open(self) -> BinaryIO:
        return self.content.open("rb") if isinstance(self.content, Path) else io.BytesIO(self.content)


def outgoing_files(folder: Path, card: str | None = None) -> list[Outgoing]:
    """The folder's files, without hidden ones, and with `card` as the README. The folder itself stays as it is."""
    check_weights(folder)
    files = []
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if path.is_file() and not any(part.startswith(".") for part in name.parts):
            files.append(Outgoing(name.as_posix(), _public_content(path)))
    if not files:
        raise InputError(folder, "holds no file to upload", "Check the path.")
    if card is None:
        return files
    return [Outgoing("README.md", card.encode()), *(file for file in files if file.name != "README.md")]


def findings(files: list[Outgoing]) -> Iterator[str]:
    """The place and kind of each likely secret or home path in the text files, never the secret itself."""
    for file in files:
        with file.open() as stream:
            if Path(file.name).name in _VOCABULARIES or b"\0" in stream.read(1024):
                continue
            stream.seek(0)
            first_line = 1
            while lines := stream.readlines(_SCANNED_AT_ONCE):
                text = _EMBEDDED_IMAGE.sub(b"", b"".join(lines)).decode(errors="replace")
                for found in secrets.find(text):
                    line = first_line + text.count("\n", 0, found.start)
                    yield f"{file.name}, line {line}: {found.kind}"
                first_line += len(lines)


def _public_content(path: Path) -> Path | bytes:
    if path.suffix == ".log":
        return without_paths(path.read_text(encoding="utf-8", errors="replace")).encode()
    if path.suffix != ".json" or path.name in _VOCABULARIES:
        return path
    try:
        settings = json.loads(path.read_bytes())
    except ValueError:
        return path
    public = _public_values(settings)
    return path if public == settings else json.dumps(public, indent=2, ensure_ascii=False).encode()


def _public_values(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _public_values(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_public_values(item) for item in value]
    return public_name(value) if isinstance(value, str) and value.count("/") > 1 and "\n" not in value else value
