"""The library words its messages for the command line. Here they get the page's words: fields in place of flags."""

import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tabs import compat
from workbench.config.settings import Setting, Settings, describe
from workbench.config.train import TrainConfig
from workbench.errors import InputError
from workbench.storage import PARTIAL

_LABELS = {"lr": "Learning rate", "out": "Folder", "repo": "Repository", "sft_weight": "SFT weight"}
_FIELDS_WITHOUT_A_SETTING = ("out", "row")
# A flag with the verb before it and the word after it. A command in backticks is matched too, and left as it is.
_MENTION = re.compile(
    r"`[^`]*`|(?:\b(?P<verb>(?i:add|use|try|give|drop|leave out)) )?(?<![^\s(])--(?P<flag>[a-z][a-z-]*)"
    r"(?: (?P<word>\w(?:[\w.-]*\w)?))?"
)
_SUBJECT = re.compile(r"(?<![^\s(])--([a-z-]+): ")  # the place of an `InputError`
_BOUND = re.compile(r"\b[Gg]ive (\d[\d,.]*) or (?:less|more)\b")
_NO_VALUE = object()


@dataclass(frozen=True)
class Fix:
    """A change of settings that the page offers as a button."""

    label: str
    changes: dict[str, Any]


def label(name: str) -> str:
    """The label of a setting's field."""
    return _LABELS.get(name, name.replace("_", " ").capitalize().replace("Val ", "Validation ").replace("Rope", "RoPE"))


def reword(message: str, sections: dict[str, str] | None = None) -> str:
    """The message with fields for flags, and without temporary folders. `sections` says where fields are folded."""
    settings = _all_settings()

    def replace(mention: re.Match[str]) -> str:
        name, value, rest = _read(mention, settings)
        if not name:
            return mention[0]
        field = f"“{label(name)}”"
        if sections and name in sections:
            field += f" (under {sections[name]})"
        verb = mention["verb"]
        if verb and value is not _NO_VALUE:
            phrase = _instruction(field, value)
            return (phrase if verb[0].isupper() else phrase[0].lower() + phrase[1:]) + rest
        if value is not _NO_VALUE and not isinstance(value, bool):
            field += f" set to {value}"
        return f"{verb} {field}{rest}" if verb else field + rest

    return _MENTION.sub(replace, _without_temporary_folders(message))


def exact_fixes(message: str) -> list[Fix]:
    """The changes that the message states with their values, such as "add --bits 4"."""
    settings = _all_settings()
    changes = []
    for mention in _MENTION.finditer(message):
        name, value, _ = _read(mention, settings)
        is_advice = mention["verb"] or message[: mention.start()].endswith(" with ")
        if name and is_advice and value is not _NO_VALUE:
            changes.append((name, value))
    subject = _SUBJECT.search(message)
    if subject and (setting := settings.get(subject[1].replace("-", "_"))):
        if re.search(r"\b[Dd]rop it\b", message):
            changes.insert(0, (setting.name, _dropped(setting)))
        if bound := _BOUND.search(message):
            with suppress(InputError):
                changes.append((setting.name, setting.parse(bound[1].replace(",", ""))))
    return [Fix(_instruction(f"“{label(name)}”", value), {name: value}) for name, value in dict.fromkeys(changes)]


def _read(mention: re.Match[str], settings: dict[str, Setting]) -> tuple[str | None, Any, str]:
    """The field's name, the value that is asked for it, and the rest of the matched text."""
    name, word = (mention["flag"] or "").replace("-", "_"), mention["word"]
    rest = f" {word}" if word and word not in ("FILE", "FOLDER", "N") else ""
    if name in _FIELDS_WITHOUT_A_SETTING:
        return name, _NO_VALUE, rest
    negated = name not in settings
    if not (setting := settings.get(name.removeprefix("no_") if negated else name)):
        return None, _NO_VALUE, rest
    if (mention["verb"] or "").lower() in ("drop", "leave out"):
        return setting.name, _dropped(setting), rest
    if setting.kind is bool:
        return setting.name, not negated, rest
    # Any word is a valid text, so there only one that the setting's help quotes counts as a value.
    if word and (setting.choices or setting.kind is not str or f"'{word}'" in setting.help):
        with suppress(InputError):
            setting.parse(word)
            return setting.name, word if setting.kind is str or not setting.choices else setting.kind(word), ""
    return setting.name, _NO_VALUE, rest


def _dropped(setting: Setting) -> Any:
    return None if setting.default == () else setting.default


def _instruction(field: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"Turn {'on' if value else 'off'} {field}"
    return f"Clear {field}" if value is None else f"Set {field} to {value}"


def _all_settings() -> dict[str, Setting]:
    """Those of every group. Where two have the same name, training's counts."""
    found: dict[str, Setting] = {}
    groups = [Settings]
    while groups:
        group = groups.pop()
        found |= describe(group)
        groups += group.__subclasses__()
    return found | describe(TrainConfig)


def _without_temporary_folders(message: str) -> str:
    """An upload or a file that is being written is named without the folder that it lies in for the moment."""
    uploads = re.escape(str(compat.upload_folder().resolve())) + "|" + re.escape(str(compat.upload_folder()))
    scratch = rf"{re.escape(tempfile.gettempdir())}/(?:tmp|workbench-)\w{{8}}|/\S*/{re.escape(PARTIAL)}\w+"
    return re.sub(rf"(?:(?:{uploads})/\w+|{scratch})/", "", message)
