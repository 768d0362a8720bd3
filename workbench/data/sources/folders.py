"""The data files of a local file, folder or zip archive, by split."""

import functools
import os
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from workbench.data.documents import SUFFIXES as DOCUMENT_SUFFIXES
from workbench.data.images.files import is_image_name
from workbench.data.images.finding import in_collection
from workbench.data.readers import SUFFIXES
from workbench.data.readers.files import DataFile, suffix_of
from workbench.data.readers.unpacking import UnpackLimit
from workbench.errors import InputError

FILE_SUFFIXES = (*SUFFIXES, *DOCUMENT_SUFFIXES, ".zip")
SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test", "testing"),
}
_PART_OF = {name: part for part, names in SPLIT_NAMES.items() for name in names}
_ABOUT = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)

_Files = dict[Path, Callable[[], DataFile]]


@dataclass(frozen=True)
class Listing:
    splits: dict[str, list[DataFile]]
    passed_over: list[str] = field(default_factory=list)  # the names of files that hold no data
    has_images: bool = False
    documents: list[DataFile] = field(default_factory=list)  # those that are passed over for the data beside them


def list_local(path: Path, name: str) -> Listing:
    try:
        if path.is_dir():
            return _list_folder(path, name)
        if not path.is_file():
            raise InputError(name, "is a pipe or a device, but data is read more than once", "Save it to a file.")
        if path.suffix.lower() == ".zip":
            return _listing(name, _members(path, name, Path()))
        return Listing({"train": [DataFile.local(path, name, path.parent)]})
    except OSError as error:
        raise InputError(error.filename or name, f"can't be read ({error.strerror})", "Check the path.") from None


def _list_folder(folder: Path, name: str) -> Listing:
    found: _Files = {}
    for path in _walk(folder):
        shown_name = f"{name.rstrip('/')}/{path.as_posix()}"
        found[path] = functools.partial(DataFile.local, folder / path, shown_name, folder)
    if not any(map(_is_data, found)):  # beside data files, an archive is likely a copy of them
        for path in [path for path in found if path.suffix.lower() == ".zip"]:
            found |= _members(folder / path, found.pop(path)().name, path)
    return _listing(name, found)


def _members(path: Path, name: str, under: Path) -> _Files:
    """An archive is read where it lies, so no name in it can make a file anywhere."""
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise InputError(name, f"can't be read ({error})", "Check that it is whole, or pack it again.") from None
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and all(map(_is_shown, Path(member.filename).parts))
    ]
    status = path.stat()
    UnpackLimit(name, status.st_size).check(sum(member.file_size for member in members))
    stated = sum(member.compress_size for member in members) or 1

    def file(member: zipfile.ZipInfo) -> DataFile:
        beside = in_collection(Path(member.filename).parent.as_posix(), archive.open)
        version = f"{path.resolve()} {status.st_mtime_ns}"
        share = member.compress_size / stated
        limit = UnpackLimit(f"{name}/{member.filename}", round(share * status.st_size), share)
        return DataFile(limit.name, member.file_size, version, lambda: archive.open(member), beside, limit)

    return {under / member.filename: functools.partial(file, member) for member in members}


def _listing(name: str, found: _Files) -> Listing:
    paths = sorted(path for path in found if not is_image_name(path.name))
    documents = [path for path in paths if suffix_of(path.name) in DOCUMENT_SUFFIXES]
    saved = Path("dataset_dict.json") in found or (
        Path("state.json") in found and any(path.suffix == ".arrow" for path in paths)
    )
    if saved:  # by `save_to_disk`, whose other files describe the data or cache what was made of it
        data = [path for path in paths if path.suffix == ".arrow" and not path.name.startswith("cache-")]
        splits = [path.parts[0] if len(path.parts) > 1 else "train" for path in data]
    else:
        data = _exported_chats(paths) or list(filter(_is_data, paths)) or documents
        named = [_split_of(path) for path in data]
        # Without a training file beside it, `test-plan.md` is just a name.
        splits = [split if split and "train" in named else "train" for split in named]
    if not data and len(paths) < len(found):
        fix = 'Add a metadata.jsonl or metadata.csv with the columns "file_name", "question" and "answer".'
        raise InputError(name, "holds images, but no rows about them", fix)
    if not data:
        raise InputError(
            name, "holds no data file", f"Give a folder with files that end in {', '.join(FILE_SUFFIXES)}."
        )
    passed_over = [] if saved else [path.as_posix() for path in sorted(set(paths) - set(data))]
    listing = Listing({}, passed_over, has_images=len(paths) < len(found))
    listing.documents.extend(found[path]() for path in documents if path not in data)
    for path, split in zip(data, splits, strict=True):
        listing.splits.setdefault(split, []).append(found[path]())
    return listing


def _exported_chats(paths: list[Path]) -> list[Path]:
    """ChatGPT's and Claude's exports hold the account, feedback and projects beside the conversations."""
    if not any(path.name in ("user.json", "users.json") for path in paths):
        return []
    return [path for path in paths if re.fullmatch(r"conversations(-\d+)?\.json", path.name)]


def _is_data(path: Path) -> bool:
    return suffix_of(path.name) in SUFFIXES and not _ABOUT.fullmatch(path.name)


def _is_shown(name: str) -> bool:
    return not name.startswith((".", "~$")) and name != "__MACOSX"  # `~$` marks Excel's locks


def _walk(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise error

    found = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = filter(_is_shown, folders)
        paths = (Path(parent, name) for name in filter(_is_shown, names))
        found += [path.relative_to(folder) for path in paths if path.is_file()]
    return sorted(found)


def _split_of(path: Path) -> str | None:
    words = [*reversed(re.split(r"[^a-z]+", path.name.lower())), *(part.lower() for part in path.parts[:-1])]
    return next((_PART_OF[word] for word in words if word in _PART_OF), None)
