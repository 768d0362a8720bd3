"""The rule for keys: each one is used, known to be harmless, or reported. One that changes what is learnt stops."""

import functools
import re
import unicodedata
from typing import Any

from workbench.data.records import BadRow, Notes, excerpt
from workbench.data.schemas.cells import as_flag, is_empty

# Whether a message or part is trained, as OpenAI, ms-swift, Axolotl, LlamaFactory and others say it.
LOSS_FLAGS = ("weight", "loss", "lossscale", "train", "training", "trainable", "lossweight", "lossmask", "steplossmask")
ID_KEYS = ("messageid", "id", "uuid")
PARENT_KEYS = ("parentid", "parent", "parentuuid", "parentmessageid", "parentmessageuuid")

_HARMLESS_NAME = re.compile(r"(\b|_)(id|uuid|index|idx)\b", re.IGNORECASE)
_HARMLESS = re.compile(
    "metadata|schemaversion|timestamp|(created|updated)(at|date)?|createtime|cachecontrol|(thought)?signature"
    "|paralleltoolcalls"
)
_HARMLESS_IN_MESSAGES = re.compile("type|status|model|usage|annotations|citations|logprobs|iserror|detail")
_MEANINGFUL = {
    "a label": re.compile("labels?|ktotag"),
    "a rejected answer": re.compile("(rejected|dispreferred|nonpreferred)(answers?|completions?|outputs?|text|[0-9])?"),
    "a loss flag": re.compile("|".join((*LOSS_FLAGS, "sampleweight"))),
    "a parent's id": re.compile("|".join(PARENT_KEYS)),
    "video or audio": re.compile("(input)?(video|audio)s?(paths?|urls?|files?)?"),
}


@functools.lru_cache(maxsize=1024)
def normalize(name: str) -> str:
    """A name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


class Keys:
    """An object whose keys are looked up by their normalized names, and which knows those that nobody took."""

    def __init__(self, value: dict[str, Any], notes: Notes) -> None:
        self._value, self._notes = value, notes
        self._left = {normalize(key): key for key, item in value.items() if item is not None}
        for name in notes.ignored:
            self._left.pop(name, None)

    def take(self, *names: str) -> Any:
        """The value of the first of these keys that is there, or None."""
        for name in names:
            if name in self._left:
                return self._value[self._left.pop(name)]
        return None

    def report_unused(self) -> None:
        if self._left:
            left = {
                key: self._value[key] for name, key in self._left.items() if not _HARMLESS_IN_MESSAGES.fullmatch(name)
            }
            report_unused(left, "message keys", self._notes)


def report_unused(unused: dict[str, Any], noun: str, notes: Notes, strict: bool = True) -> None:
    """Name the keys that a row leaves out. If `strict`, one that would change what is learnt makes it a bad row."""
    for key, value in unused.items():
        if is_empty(value):
            continue
        if strict and (meaning := _meaning(key, value)):
            what = f"{excerpt(key)} looks like {meaning}, which can't be used here (it holds {excerpt(value)})"
            raise BadRow("columns not understood", what, f"To train without it, give --columns ignore={key}.")
        if not (_HARMLESS_NAME.search(key) or _HARMLESS.fullmatch(normalize(key))):
            notes.unused.setdefault(noun, []).append(key)


def _meaning(key: str, value: Any) -> str | None:
    name = normalize(key)
    if name in (*LOSS_FLAGS, "sampleweight") and as_flag(value):
        return None  # it asks for what is done anyway
    return next((meaning for meaning, pattern in _MEANINGFUL.items() if pattern.fullmatch(name)), None)


def listed(names: list[str] | tuple[str, ...]) -> str:
    return ", ".join(map(excerpt, names[:20])) + (", …" if len(names) > 20 else "")
