"""E-mail addresses, and the name of an account: in a home path, and wherever it recurs."""

import functools
import re
from collections.abc import Iterator

Span = tuple[int, int]
STAND_IN_NAME = "user"

_DOMAIN = re.compile(r"@((?:[A-Za-z\d-]{1,63}\.){1,8}[A-Za-z]{2,24})(?![\w(-])")
_MAILBOX = re.compile(r"(?<![\w.%+-])\w[\w.%+-]*$", re.ASCII)
_NOT_MAIL = re.compile(r"git@.*|.*[@.]example\.(com|org|net)|.*\.(png|jpe?g|gif|svg|webp|js|ts|css|json|service|T)")
_NAME = r"\w(?:[\w.-]{0,62}\w)?"
_HOME = re.compile(
    rf"(?::\\{{1,4}}Users\\{{1,4}}|[A-Za-z]:?/Users/)({_NAME}(?: [A-Z][\w.-]{{0,30}}){{1,2}})(?=[\\/])"  # with spaces
    rf"|(?:/Users/|(?<![\w.@~}})\]])/home/|\\n/home/|:\\{{1,4}}Users\\{{1,4}})({_NAME})"
    r"|(?<![a-z\d])--?(?:Users|home)-(\w+)-"  # Claude Code and pi name a folder after the project's path, with dashes
)
_NOT_ACCOUNTS = (STAND_IN_NAME, "Shared", "Public", "Default")
# Names that are words of code or of prose too. These are replaced only where they stand as an account's.
_COMMON_WORDS = re.compile(
    "aider|codex|copilot|cursor|droid|gemini|opencode|openhands|"  # a container's account is often named for its agent
    "admin|administrator|agent|alex|android|angular|april|azureuser|bill|build|chase|claude|code|coder|codespace|"
    "data|debian|demo|deploy|developer|docker|example|frank|git|grant|guest|home|index|jack|jenkins|linux|"
    "linuxbrew|local|main|mark|media|mysql|name|nginx|node|owner|page|postgres|python|root|ruby|runner|rust|"
    "sandbox|server|service|staff|test|tester|ubuntu|username|users|vscode|will|work|worker|workspace"
)
_AS_ACCOUNT = "|".join(
    (
        r"(?:(?<=USER=)|(?<=LOGNAME=)|(?<=~)|(?<=\d\()){0}\b",  # the environment, ~name, and the output of `id`
        r"\b{0}(?=@[A-Za-z][\w-]*[: ])",  # a shell's prompt
        r"(?<=\d ){0}(?= +\w+ +\d)|(?<= ){0}(?= +\d[.\dKMG]* [A-Z][a-z][a-z] )",  # the owner and group in `ls -l`
    )
)


def find_emails(text: str) -> Iterator[Span]:
    for match in _DOMAIN.finditer(text) if "@" in text else ():
        if mailbox := _MAILBOX.search(text, max(0, match.start() - 64), match.start()):
            start = mailbox.start()
            if text[start - 1 : start + 1] in ("\\n", "\\t"):  # an escape inside JSON
                start += 1
            if not _NOT_MAIL.fullmatch(text, start, match.end()):
                yield start, match.end()


def find_home_names(text: str) -> Iterator[Span]:
    """The account's name in each home path."""
    for match in _HOME.finditer(text) if "Users" in text or "home" in text else ():
        group = match.lastindex or 0
        before = text[max(0, match.start() - 200) : match.start()]
        if match[group] not in _NOT_ACCOUNTS and not ("/home" in match[0] and re.search(r"https?://\S*$", before)):
            yield match.span(group)


@functools.lru_cache(maxsize=64)
def account_pattern(names: frozenset[str]) -> re.Pattern[str]:
    """Matches these accounts' names as whole words, in any letter case."""
    patterns = []
    for name in sorted(names, key=len, reverse=True):
        if len(name) < 4 or _COMMON_WORDS.fullmatch(name.lower()):
            patterns.append(_AS_ACCOUNT.format(re.escape(name)))
        else:
            patterns.append(rf"(?:(?<![^\W_])|(?<=\\[nt]))(?i:{re.escape(name)})(?![^\W_]|\()")
    return re.compile("|".join(patterns))
