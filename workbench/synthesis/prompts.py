"""The teacher's prompts: the built-in ones, with the user's edits laid over them."""

from pathlib import Path
from string import Template

from workbench.config.files import read_yaml
from workbench.errors import InputError
from workbench.paths import ASSETS

BUILT_IN = ASSETS / "teacher-prompts.yaml"
_NEEDED = {"question": "sentence", "paraphrase": "question", "example": "examples"}


class Prompts:
    def __init__(self, file: str | None = None) -> None:
        self._texts = read_yaml(BUILT_IN)
        for name, text in read_yaml(Path(file).expanduser()).items() if file else ():
            if name not in self._texts or not isinstance(text, str) or not text.strip():
                raise InputError(file, f"{name!r} is not a prompt", f"Give text for any of {', '.join(self._texts)}.")
            if name in _NEEDED and _NEEDED[name] not in Template(text).get_identifiers():
                raise InputError(file, f"the prompt {name} lacks ${_NEEDED[name]}", "Put it where that text belongs.")
            self._texts[name] = text

    def fill(self, name: str, **values: str) -> str:
        return Template(self._texts[name]).safe_substitute(values).strip()

    def style(self, number: int) -> str:
        styles = self._texts["styles"].strip().splitlines()
        return styles[number % len(styles)]
