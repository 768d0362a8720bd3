"""A reverted or forked Codex session goes on in a new file, whose `history_base` names the start of another."""

from typing import Any

from workbench.data.logs.folder import LogFolder, Records, stem_of
from workbench.data.logs.log import nested
from workbench.data.readers.files import DataFile
from workbench.data.records import Record, notice
from workbench.errors import InputError

_MOST_LINKS = 200


def whole_session(file: DataFile, records: Records, folder: LogFolder) -> Records | None:
    """The file's records after those that it inherits; or None, if a later file holds what became of its session."""
    first = next(records)
    header = first.value if isinstance(first, Record) else None
    if nested(header, "payload", "history_mode") == "paginated" or nested(header, "payload", "history_base"):
        session = nested(header, "payload", "id")
        same = [other for other, start in folder.first_values if _session_of(start) == session]
        if any(stem_of(other) > stem_of(file) for other in same):  # a name starts with its time
            return None
    return _with_base(file, first, records, folder, links=0)


def _session_of(header: Any) -> str:
    return nested(header, "payload", "id") if nested(header, "type") == "session_meta" else ""


def _with_base(file: DataFile, first: Any, rest: Records, folder: LogFolder, links: int) -> Records:
    yield first
    header = first.value if isinstance(first, Record) else None
    if base_id := nested(header, "payload", "history_base", "thread_id"):
        base, end = _find(base_id, file, folder), nested(header, "payload", "history_base", "end_ordinal_exclusive")
        if not base or not end.isdigit() or links > _MOST_LINKS:
            what = f"its history is in the rollout {base_id[:60]}, which is missing"
            raise InputError(file.name, what, "Give the whole sessions folder, or put that file beside this one.")
        inherited, undone = folder.read(base), 0
        for number, record in enumerate(_with_base(base, next(inherited, None), inherited, folder, links + 1)):
            value = record.value if isinstance(record, Record) else None
            ordinal = int(nested(value, "ordinal")) if nested(value, "ordinal").isdigit() else number
            if record and (ordinal < int(end) or _session_of(value)):
                yield record
            elif nested(value, "payload", "role") == "assistant" and not nested(header, "payload", "forked_from_id"):
                undone += 1
        if undone:
            what = "replies that were reverted, left out"
            yield notice(what, base.name, f"{what}: {undone}", "Nothing needs to be done.", undone, "replies")
    yield from rest


def _find(rollout: str, near: DataFile, folder: LogFolder) -> DataFile | None:
    """A rollout's id ends its file's name. The first one of a session has the session's id."""
    renamed = (
        file
        for file, start in folder.first_values
        if _session_of(start) == rollout and not nested(start, "payload", "history_base")
    )
    return folder.ending_in(f"-{rollout}", near) or folder.ending_in(f"_{rollout}", near) or next(renamed, None)
