"""Keys, passwords, e-mail addresses and home paths in text. Nothing is ever checked over the network.

The rules for keys are detect-secrets', with a few that it lacks. They are slow, so they run only around long words.
"""

import functools
import re
import string
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

EMAIL, HOME, PASSWORD = "e-mail address", "home path", "password or key"
_STAND_INS = {EMAIL: "user@example.com", HOME: "user"}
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
_IN_URL = re.compile(r"://[^\s:/@]{0,200}:([^\s/@$<{\[*]{1,200})@")
_NAMES = ("key", "token", "secret", "passw", "pwd")
_NAME = r"(?:(?:api|access|secret|private|auth|client|account)[_-]?key|token|secret|passw(?:or)?d|pwd)"
_ASSIGNED = re.compile(_NAME + r"""\\?["']?[ \t]{0,9}(?::=|=>|[:=])[ \t]{0,9}(\\?["']?)([^\s"'`,;&\\]{8,500})""")
_SECRET_NAME = re.compile(f".*{_NAME}", re.IGNORECASE)
_CODE = re.compile(r"[(\[{<]|^[$%/~.*]|^[A-Za-z_]\w*(\??\.[A-Za-z_]\w{0,24})+[)!]*$|^[A-Z\d]+(_[A-Z\d]+)+$")
_DOMAIN = re.compile(r"@((?:[A-Za-z\d-]{1,63}\.){1,8}[A-Za-z]{2,24})(?![\w(-])")
_MAILBOX = re.compile(r"(?<![\w.%+-])\w[\w.%+-]*$", re.ASCII)
_NO_MAIL = re.compile(r"git@.*|.*[@.]example\.(com|org|net)|.*\.(png|jpe?g|gif|svg|webp|js|ts|css|json|service|T)")
# Claude Code and pi name folders after the project's path, with dashes.
_HOME = re.compile(r"(?:/Users/|/home/|:\\{1,4}Users\\{1,4})(\w(?:[\w.-]{0,62}\w)?)|/--?(?:Users|home)-(\w+)-")


@dataclass(frozen=True)
class Finding:
    kind: str
    start: int
    end: int


def find(text: str) -> list[Finding]:
    """In order, and without overlaps. Of a home path, the user's name is the finding."""
    findings: list[Finding] = []
    candidates = [*_keys(text), *_passwords(text), *_personal(text)]
    for one in sorted(candidates, key=lambda one: one.start):
        if not findings or one.start >= findings[-1].end:
            findings.append(one)
        elif one.end > findings[-1].end and one.kind != EMAIL:
            findings[-1] = Finding(findings[-1].kind, findings[-1].start, one.end)
    return findings


def kinds(content: Any) -> Counter[str]:
    """How many findings of each kind a text or a row has."""
    counts: Counter[str] = Counter()

    def count(text: str, findings: list[Finding]) -> str:
        counts.update(one.kind for one in findings)
        return text

    _each_text(content, count)
    return counts


def redact(content: Any) -> Any:
    """A copy of a text or a row with a stand-in for each finding."""

    def replace(text: str, findings: list[Finding]) -> str:
        pieces, position = [], 0
        for one in findings:
            pieces += [text[position : one.start], _STAND_INS.get(one.kind, _REDACTED)]
            position = one.end
        return "".join(pieces) + text[position:]

    return _each_text(content, replace)


def _each_text(value: Any, change: Callable[[str, list[Finding]], str], name: str = "") -> Any:
    if isinstance(value, dict):
        if value.keys() == {"type", "image"}:
            return value  # an image's path is never trained
        return {_each_text(key, change): _each_text(one, change, key) for key, one in value.items()}
    if isinstance(value, list):
        return [_each_text(one, change) for one in value]
    if not isinstance(value, str) or len(value) < 6:
        return value
    if 8 <= len(value) < 500 and _SECRET_NAME.fullmatch(name) and _is_secret(value, name, quoted=True):
        return change(value, [Finding(PASSWORD, 0, len(value))])  # the argument of a tool call
    return change(value, _find_repeated(value) if len(value) < 2**15 else find(value))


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


def _passwords(text: str) -> Iterator[Finding]:
    if "://" in text:
        yield from (Finding("password in a URL", *match.span(1)) for match in _IN_URL.finditer(text))
    lower = text.encode("ascii", "replace").lower().decode()  # `str.lower` can change the length
    if any(name in lower for name in _NAMES):
        for match in _ASSIGNED.finditer(lower):
            start, end = match.span(2)
            if _is_secret(text[start:end], lower[match.start() : start], quoted=bool(match[1])):
                yield Finding(PASSWORD, start, end)


def _is_secret(value: str, name: str, quoted: bool) -> bool:
    """A literal, as against a variable or a placeholder. Programs call many things a token, so those must be long."""
    if _CODE.search(value) or " " in value or ("token" in name.lower() and len(value) < 16):
        return False
    has_digit = any(map(str.isdigit, value))
    return (has_digit and not value.isdigit()) or (quoted and "passw" in name.lower() and "passw" not in value.lower())


def _personal(text: str) -> Iterator[Finding]:
    for match in _DOMAIN.finditer(text) if "@" in text else ():
        if mailbox := _MAILBOX.search(text, max(0, match.start() - 64), match.start()):
            escaped = text[mailbox.start() - 1 : mailbox.start() + 1] in ("\\n", "\\t")  # inside JSON
            if not _NO_MAIL.fullmatch(text, mailbox.start() + escaped, match.end()):
                yield Finding(EMAIL, mailbox.start() + escaped, match.end())
    for match in _HOME.finditer(text) if "Users" in text or "home" in text else ():
        group = 1 if match[1] else 2
        in_address = match[0].startswith("/home") and re.search(
            r"https?://\S*$", text[max(0, match.start() - 200) : match.start()]
        )
        if match[group] not in (_STAND_INS[HOME], "Shared", "Public") and not in_address:
            yield Finding(HOME, *match.span(group))
