"""Keys, passwords, e-mail addresses and accounts' names in text. Nothing is ever checked over the network.

The rules for keys are detect-secrets', with a few that it lacks. They are slow, so they run only around long words.
"""

import functools
import re
import string
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from workbench.data.quality import passwords, personal

PASSWORD, EMAIL, HOME, ACCOUNT = "password or key", "e-mail address", "home path", "account name"
_STAND_INS = {EMAIL: "user@example.com", HOME: personal.STAND_IN_NAME, ACCOUNT: personal.STAND_IN_NAME}
_REDACTED = "[REDACTED]"

_MORE_KEYS = {
    "Anthropic key": r"sk-ant-[\w-]{20,}",
    "API key": r"sk-(?=[\w-]*\d)(?=[\w-]*[A-Za-z0-9]{16})[\w-]{20,}",
    "Hugging Face token": r"hf_[A-Za-z0-9]{30,}",
    "GitHub Token": r"github_pat_\w{30,}",
    "Google key": r"AIza[\w-]{35}|ya29\.[\w-]{30,}",
    "Groq or xAI key": r"(?:gsk_|xai-)[A-Za-z0-9]{40,}",
    "NPM tokens": r"npm_[A-Za-z0-9]{36}",
    "bearer token": r"Bearer +((?=[\w.+/=-]*\d)[\w.+/=-]{20,})",
}
# Addresses are no secrets. The others are found below in full, or match ordinary words and hashes.
_UNUSED_RULES = ("Public IP (ipv4)", "Basic Auth Credentials", "Private Key", "Artifactory Credentials")
_SHORTEST, _LONGEST, _AROUND = 20, 4096, 60  # a longer word is encoded data
_WORD_BYTES = (string.ascii_letters + string.digits + "_-+/=.").encode()
_WORD_MASK = bytes(ord("x") if byte in _WORD_BYTES else ord(" ") for byte in range(256))
_RANDOM = re.compile(r"\d|[A-Z]{12}|(?:[A-Z]+[a-z]{1,3}){4}")
_REST_OF_KEY = re.compile(r"(?:\.?[\w-])*", re.ASCII)

_PRIVATE_KEY = re.compile(
    r"-{4,5} ?BEGIN [A-Z\d ]{0,30}PRIVATE KEY(?: BLOCK)? ?-{4,5}"
    r"(?:(?s:(?:(?!BEGIN ).){0,16000}?)END [A-Z\d ]{0,30}PRIVATE KEY(?: BLOCK)? ?-{4,5}|(?:(?:\s|\\n)+[\w+/=]{16,})+)"
)
_LONGEST_REMEMBERED = 100  # a password that was found once is looked for in all of its row
_MOST_ACCOUNTS = 50
_ROLES = ("system", "user", "assistant", "tool")  # an account may be called so too


@dataclass(frozen=True)
class Finding:
    kind: str
    start: int
    end: int


def find(text: str) -> list[Finding]:
    """In order, and without overlaps. Of a home path, the account's name is the finding."""
    finders = {PASSWORD: passwords.find_passwords, EMAIL: personal.find_emails, HOME: personal.find_home_names}
    return _merged([*_keys(text), *(Finding(kind, *span) for kind, spans in finders.items() for span in spans(text))])


def _merged(candidates: list[Finding]) -> list[Finding]:
    findings: list[Finding] = []
    for found in sorted(candidates, key=lambda found: found.start):
        if not findings or found.start >= findings[-1].end:
            findings.append(found)
        elif found.end > findings[-1].end and found.kind != EMAIL:
            findings[-1] = Finding(findings[-1].kind, findings[-1].start, found.end)
    return findings


class Scanner:
    """Finds and redacts in texts and rows. It remembers the accounts that it meets, whose names may recur."""

    def __init__(self) -> None:
        self._accounts: frozenset[str] = frozenset()

    def learn(self, content: Any) -> set[str]:
        """Note the accounts in a row. Returns its passwords, as far as they can be told from ordinary words."""
        values, accounts = set(), set()

        def note(text: str, name: str) -> str:
            for found in _find_in(text, name):
                value = text[found.start : found.end]
                if found.kind == HOME:
                    accounts.add(value)
                elif found.kind == PASSWORD and _is_distinctive(value):
                    values.add(value)
            return text

        _each_text(content, note)
        if not accounts <= self._accounts:  # the row's own always count, however many a large dataset has
            self._accounts = frozenset(accounts | self._accounts if len(self._accounts) < _MOST_ACCOUNTS else accounts)
        return values

    def redact(self, content: Any) -> tuple[Any, Counter[str]]:
        """A copy of a text or a row with a stand-in for each finding, and how many there were of each kind."""
        values, counts = self.learn(content), Counter[str]()
        recurring = {ACCOUNT: personal.account_pattern(self._accounts)} if self._accounts else {}
        if values:
            either = "|".join(map(re.escape, sorted(values, key=len, reverse=True)))
            recurring[PASSWORD] = re.compile(f"(?<![A-Za-z0-9])(?:{either})(?![A-Za-z0-9])")

        def replace(text: str, name: str) -> str:
            again = (
                Finding(kind, *match.span()) for kind, known in recurring.items() for match in known.finditer(text)
            )
            pieces, position = [], 0
            for found in _merged([*_find_in(text, name), *again]):
                pieces += [text[position : found.start], _STAND_INS.get(found.kind, _REDACTED)]
                position = found.end
                counts[found.kind] += 1
            return "".join(pieces) + text[position:]

        return _each_text(content, replace), counts


def _is_distinctive(password: str) -> bool:
    is_word_or_number = password.isdigit() or (password.isalpha() and len(password) < 16)
    return 6 <= len(password) <= _LONGEST_REMEMBERED and not is_word_or_number


def kinds(content: Any) -> Counter[str]:
    """How many findings of each kind a text or a row has."""
    return Scanner().redact(content)[1]


def redact(content: Any) -> Any:
    """A copy of a text or a row with a stand-in for each finding."""
    return Scanner().redact(content)[0]


def _each_text(value: Any, change: Callable[[str, str], str], name: str = "") -> Any:
    """`change` gets each text, with the key that it stands under."""
    if isinstance(value, dict):
        if value.keys() == {"type", "image"}:
            return value  # an image's path is never trained
        return {
            key if key.isidentifier() else change(key, ""): item
            if key == "role" and item in _ROLES
            else _each_text(item, change, key)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value, name) if isinstance(value, str) else value


def _find_in(text: str, name: str) -> list[Finding]:
    if len(text) < 500 and name != "content" and passwords.is_secret(name, text):  # the argument of a tool call
        return [Finding(PASSWORD, 0, len(text))]
    return _find_repeated(text) if len(text) < 2**15 else find(text)


_find_repeated = functools.lru_cache(maxsize=1024)(find)  # rows share their system prompts and tools


@functools.cache
def _rules() -> list[tuple[str, re.Pattern[str]]]:
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class

    plugins: dict[str, Any] = get_mapping_from_secret_type_to_class()
    theirs = [
        (kind, pattern)
        for kind, plugin in sorted(plugins.items())
        if kind not in _UNUSED_RULES
        for pattern in getattr(plugin, "denylist", ())
    ]
    return theirs + [(kind, re.compile(pattern, re.ASCII)) for kind, pattern in _MORE_KEYS.items()]


def _keys(text: str) -> Iterator[Finding]:
    if "PRIVATE KEY" in text:
        yield from (Finding("Private Key", *match.span()) for match in _PRIVATE_KEY.finditer(text))
    mask, end = text.encode("ascii", "replace").translate(_WORD_MASK) + b" ", 0
    while (start := mask.find(b"x" * _SHORTEST, end)) >= 0:
        end = mask.find(b" ", start)
        if end - start <= _LONGEST and _RANDOM.search(text, start, end) and _is_varied(text[start:end]):
            for kind, rule in _rules():
                for match in rule.finditer(text, max(0, start - _AROUND), end + _AROUND):
                    if (finding := _key(kind, match)) and finding.start < end and finding.end > start:
                        yield finding


def _is_varied(word: str) -> bool:
    """On a long word that repeats the start of a key, some rules take quadratic time."""
    return len(word) < 256 or len(set(word)) > 12


def _key(kind: str, match: re.Match[str]) -> Finding | None:
    """Rules match a key's surroundings, or only its start. The finding is the whole key."""
    text = match.string
    start, end = match.span(1) if match.lastindex and len(match[1] or "") >= 16 else match.span()
    if text[start - 1 : start].isalnum() and text[start - 2 : start - 1] != "\\" and not text.endswith("bot", 0, start):
        return None  # by chance, inside a hash. Telegram's addresses have "bot" before the token.
    return Finding(kind, start, _REST_OF_KEY.match(text, end).end())  # type: ignore[union-attr]
