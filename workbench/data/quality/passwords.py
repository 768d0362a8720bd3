"""Secrets that have no shape of their own, and are told by the name or the command before them."""

import re
from collections.abc import Iterator

Span = tuple[int, int]

_HINT = re.compile("pass|pwd|secret|token|key|credential|auth|salt", re.IGNORECASE | re.ASCII)
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{3,80}+)(?:\\?["']\]?)?(?:: ?(?:str|string)(?= =))?"""
    r"(?P<operator>[ \t]{0,20}(?::=|=>|[:=])(?![=:])[ \t]{0,20})",
    re.ASCII,
)
_QUOTED = re.compile(r"""(\\?["'])((?:(?!\1)(?:\\.|[^\n\\])){1,500})\1""")
_BARE = re.compile(r"""(?:(?!\\[nrt"])[^\s"'`]){1,500}""")
_LINE_START = re.compile(r"(?:\A|\n|\\n)(?:[ \t]*\d+[\t→:]|\S+:\d+:)?[+#]?(?P<indent>[ \t]*)(?:- |export )?\Z")
_LINE_END = re.compile(r"[ \t]*(?:\Z|[\r\n#]|\\[nr])")

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_QUALIFIERS = ("base", "value", "prod", "production", "dev", "staging", "live", "old", "new", "b", "hex")
_PASSWORD = re.compile(r".*(password|passwd|passphrase)|pwd|pass|secret")
_PRIVATE_KEYS = re.compile(r"(api|access|secret|private|auth|client|account|encryption|signing|master|license|app)key$")
_OTHER_KEYS = re.compile(
    r"(public|primary|foreign|cache|sort|partition|idempotency|storage|object|page|next)(key|token)$"
)

_PLACEHOLDER = re.compile(
    r"[$%<{\[(*#!&|>~/.-].*[>}\])%]|[$~/]\S*|\.\.?/.*|[*x.…_-]+|.*(\$\{|\{\{|\$\(|\.\.\.|xxxx).*|(your|my)[_ -].*"
    r"|true|false|null|none|nil|undefined|yes|required|optional|include|string|str|bytes|text|any|bool(ean)?|int|number",
    re.IGNORECASE,
)
_CODE = re.compile(
    r"[(\[{].*|[&*!@]?[A-Za-z_][\w:]*(\??\.[A-Za-z_]\w*)*[(\[<].*|[A-Za-z_]\w*(\??\.[A-Za-z_]\w{0,24})+!?"
)
_VARIABLE = re.compile(r"[A-Z\d]+(_[A-Z\d]+)+|[a-z]+(_[a-z]+)+\d?|[A-Za-z][a-z]+([A-Z][a-z]+)+\d?")

_ARGUMENT = r"""(?:'([^'\n]+)'|\\?"([^"\n\\]+)\\?"|([^\s'"`\\]+))"""
# For each pattern, a word that must be in the text. The secret is the last group that matched.
_FORMS = [
    ("://", r"://[^\s:/@]{0,200}:([^\s/$<{\[*'\"][^\s/'\"]{0,200})@"),
    (
        "authorization",
        r"""(?i)authorization\\?["']?\s{0,9}[:=,]\s{0,9}\\?["']?"""
        r"(?:basic|bearer|token|bot|apikey) +([\w.+/=~|:-]{8,})",
    ),
    ("cookie", r"""(?i)\bcookie\\?["']?: *\\?["']?([\w.-]+=[^\s;'"\\]{8,}(?:; ?[\w.-]+=[^\s;'"\\]*)*)"""),
    ("--", r"--(?:[a-z]+-)?(?:password|passphrase|secret|token|api-key) +(?!-)" + _ARGUMENT),
    ("-p", r"\b(?:mysql|mariadb)[\w-]*\b[^\n|;&]{0,200}? -p" + _ARGUMENT),
    ("-p", r"\b(?:sshpass|docker login|mongosh|az login)\b[^\n|;&]{0,200}? -p ?" + _ARGUMENT),
    ("redis-cli", r"\bredis-cli\b[^\n|;&]{0,200}? -a +" + _ARGUMENT),
    ("curl", r"""\bcurl\b[^|;&]{0,300}? (?:-u|--user) ?["']?[^\s:'"]+:([^\s'"\\]+)"""),
    ("'", r"(?i)\b(?:identified by|(?:with|login|encrypted) password) +'([^'\n]+)'"),
    ("</", r"(?i)<(?:\w*password|secret|api_?key|token)>([^<\s]+)</"),
    ("env ", r"(?m)^ENV [A-Z_]*(?:PASSWORD|SECRET|TOKEN|API_KEY) +" + _ARGUMENT),  # Dockerfile
    ("pass:", r"-pass(?:in|out)? pass:" + _ARGUMENT),  # OpenSSL
    ("password is", r"(?i)\bpassword is:? +[`'\"]?((?=\S*\d)(?=\S*[a-z])[^\s`'\"]{5,}[^\s`'\".,])"),
    ("login", r"\blogin +\S+\s+password +(\S+)"),  # .netrc
    ("value:", r"name: +[A-Z_]*(?:PASSWORD|SECRET|TOKEN|API_KEY)\s+value: +" + _ARGUMENT),  # Kubernetes
]
_COMPILED_FORMS = [(word, re.compile(pattern)) for word, pattern in _FORMS]


def find_passwords(text: str) -> Iterator[Span]:
    """Where values stand that are assigned to a secret's name, or given to a header or a command as a secret."""
    lower = text.lower()
    for word, form in _COMPILED_FORMS:
        for match in form.finditer(text) if word in lower else ():
            value = match[match.lastindex or 0]
            is_prose = word in ("--", "authorization") and re.fullmatch(r"[a-z]{1,9}\W?|[A-Z_]+", value)
            if not is_prose and not _PLACEHOLDER.fullmatch(value):
                yield match.span(match.lastindex or 0)
    for match in _ASSIGNMENT.finditer(text) if _HINT.search(text) else ():
        if _HINT.search(match["name"]) and (span := _assigned_secret(match)):
            yield span


def is_secret(name: str, value: str) -> bool:
    """Whether a literal text under this name is a secret, and not a placeholder, a label or a message."""
    kind = _kind_of(name)
    if not kind or _PLACEHOLDER.fullmatch(value):
        return False
    has_digit = any(map(str.isdigit, value))
    if " " in value:  # a passphrase, if it is no message
        return kind == "password" and not _HINT.search(value) and (name.isupper() or "phrase" in name.lower())
    names_itself = (
        _last_word(name) in value.lower()
        and not has_digit
        and not (name.isupper() and value.isalpha() and len(value) > 10)
    )
    is_action = re.fullmatch(r"[A-Za-z]+(/[A-Za-z_]+)+|![a-z]+", value)  # such as Redux's, or a tag in YAML
    if kind == "password":
        return len(value) >= 4 and not names_itself and not is_action and not re.fullmatch(r"[A-Z]+(_[A-Z]+)+", value)
    if kind == "key":
        return len(value) >= 8 and not value.isdigit() and (has_digit or (name.isupper() and not _HINT.search(value)))
    # Programs call many things a token or a key, so those must look random.
    is_random = len(re.findall(r"\d[A-Za-z]|[a-z][A-Z]", value)) >= 3 and has_digit
    return len(value) >= 16 and is_random and "://" not in value


def _last_word(name: str) -> str:
    words = [word.lower() for word in _WORDS.findall(name)]
    while len(words) > 1 and words[-1] in _QUALIFIERS:
        words.pop()
    return words[-1] if words else ""


def _kind_of(name: str) -> str | None:
    """A "password" may be any word, a "key" has a digit, and a "token" is long and random."""
    word = _last_word(name)
    joined = re.sub("[^a-z]", "", name.lower()).rpartition(word)[0] + word if word else ""
    if _PASSWORD.fullmatch(word):
        is_other_pass = re.search(
            "(first|second|last|single|render|proxy|by|should|did)pass$|(existing|pull)secret", joined
        )
        return None if is_other_pass or name == "PASS" else "password"
    if _PRIVATE_KEYS.search(joined) or (name.isupper() and word.endswith(("token", "secret"))):
        return "key"
    is_token = word.endswith(("token", "secret")) or word in ("auth", "credentials", "salt")
    return "token" if (is_token or (word == "key" and joined != "key")) and not _OTHER_KEYS.search(joined) else None


def _assigned_secret(match: re.Match[str]) -> Span | None:
    text, name, start = match.string, match["name"], match.end()
    if quoted := _QUOTED.match(text, start):
        return quoted.span(2) if is_secret(name, quoted[2]) else None
    if not (bare := _BARE.match(text, start)):
        return None
    line = _LINE_START.search(text, max(0, match.start() - 80), match.start())
    fills_line = bool(line and _LINE_END.match(text, bare.end())) and not bare[0].endswith((",", ";", "(", "{"))
    value = bare[0]
    if not fills_line:  # it ends where a query, a connection string, a list or a sentence goes on
        in_query = text[match.start() - 1 : match.start()] in ("?", "&")
        value = re.split("[&#]" if in_query else r";|,\w+=", value)[0].rstrip(",.)]}")
    if not value or _CODE.fullmatch(value) or not is_secret(name, value):
        return None
    # Without quotes, a plain word is a variable, except in a shell's assignment or on a line of a settings file.
    in_shell = match["operator"] == "=" and name.isupper() and not bare[0].endswith((",", ")"))
    in_settings = fills_line and (
        match["operator"].startswith(": ") or bool(line and not line["indent"] and match["operator"] == "=")
    )
    if _VARIABLE.fullmatch(value):
        is_literal = name.isupper() and (in_shell or in_settings) and not value.isupper()
    else:
        is_literal = in_shell or in_settings or not re.fullmatch(r"[A-Za-z_]+\W*|[a-z]{1,4}\d|\d+", value)
    return (start, start + len(value)) if is_literal else None
