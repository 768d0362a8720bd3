"""Uploads to the Hugging Face Hub. A token is only ever passed along: it is never stored, logged or shown."""

import functools
import io
import itertools
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import httpx2
import yaml
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoCard, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import parse_ratelimit_headers, validate_repo_id

from workbench.config.settings import Settings, setting
from workbench.errors import Failure, InputError
from workbench.export.hub.privacy import Outgoing, findings, outgoing_files
from workbench.progress import OnProgress, Progress, ignore

log = logging.getLogger(__name__)
T = TypeVar("T")
RepoType = Literal["model", "dataset", "space"]

RETRY_WAITS = (1, 4, 15)  # seconds
LONGEST_WAIT = 300  # the window of the Hub's rate limits
# Left beside new weights, these would make a library load the old model, or a mix of both.
_LOADED_WITH_WEIGHTS = re.compile(r"[^/]*\.safetensors(\.index\.json)?|(adapter_)?config\.json")
_BILLING = "See the account's plan and storage at https://huggingface.co/settings/billing."
_NEW_TOKEN = "Make one with write access at https://huggingface.co/settings/tokens"


@dataclass(frozen=True, kw_only=True)
class Destination(Settings):
    title = "Hub"

    repo: str = setting("", "The repository, as OWNER/NAME. Without an owner it is your own account's.")
    public: bool = setting(False, "Let everyone see the repository.")
    overwrite: bool = setting(False, "Replace files that the repository already holds.")
    allow_findings: bool = setting(False, "Upload even though the scan finds likely secrets or home paths.")

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            validate_repo_id(self.repo)
        except HFValidationError:
            fix = "Give OWNER/NAME, made of letters, digits, '-', '_' and '.'."
            raise InputError("--repo", f"{self.repo!r} is not a repository name", fix) from None


def owners(token: str | None = None) -> list[str]:
    """The token's account, then the organizations that it may write to. Without a token, the usual login is used."""
    api = _client(token)
    with _explained("Hub token"):
        account = _patiently(api.whoami)
    return [account["name"], *(org["name"] for org in account.get("orgs", []) if org.get("roleInOrg") != "read")]


def upload_folder(
    folder: Path,
    destination: Destination,
    repo_type: RepoType = "model",
    token: str | None = None,
    card: Callable[[str], str] | None = None,
    on_progress: OnProgress = ignore,
) -> str:
    """Upload a folder in one commit, and return the repository's address.

    `card` gives the README for the repository's full name, in place of the folder's own.
    """
    api = _client(token)
    repo = destination.repo if "/" in destination.repo else f"{owners(token)[0]}/{destination.repo}"
    files = outgoing_files(folder, card(repo) if card else None)
    on_progress(Progress("Scanning for secrets"))
    if not destination.allow_findings and (found := list(itertools.islice(findings(files), 5))):
        fix = "Take them out, or add --allow-findings if they are harmless."
        raise InputError(repo, f"the upload holds likely secrets or home paths ({'; '.join(found)})", fix)

    with _explained(repo, repo_type), ExitStack() as opened:
        _check_card(files, repo_type)
        stale = _make_room(api, repo, repo_type, destination, {file.name for file in files})
        readers = [opened.enter_context(_WatchedReader(file)) for file in files]
        operations: list[Any] = [CommitOperationDelete(name) for name in stale]
        for done, (file, reader) in enumerate(zip(files, readers, strict=True)):
            on_progress(Progress("Hashing the files", done, len(files)))
            operations.append(CommitOperationAdd(file.name, reader))
        total = sum(file.size for file in files)
        for reader in readers:
            reader.on_read = lambda: on_progress(Progress("Uploading", sum(file.reached for file in readers), total))
        message = "Upload with Fine-tune Workbench"
        _patiently(
            lambda: api.create_commit(repo, operations, commit_message=message, repo_type=repo_type, num_threads=1)
        )
    return f"{api.endpoint}/{'' if repo_type == 'model' else repo_type + 's/'}{repo}"


class _WatchedReader(io.BufferedReader):
    """The client has no callback for progress, but it sends what it reads."""

    def __init__(self, file: Outgoing) -> None:
        super().__init__(file.open())  # type: ignore[arg-type]
        self.reached = 0
        self.on_read: Callable[[], None] | None = None

    def read(self, size: int | None = -1) -> bytes:
        chunk = super().read(size)
        if self.on_read and (not self.peek(1) or abs(self.tell() - self.reached) >= 1 << 20):
            self.reached = self.tell()
            self.on_read()
        return chunk


def _client(token: str | None) -> HfApi:
    token = (token or get_token() or "").strip()
    if not token:
        fix = f"{_NEW_TOKEN}, then run `hf auth login`, set HF_TOKEN, or type it into the page."
        raise InputError("Hub token", "there is none", fix)
    if not re.fullmatch(r"[!-~]+", token):  # the HTTP library would quote a bad header in its error
        raise InputError("Hub token", "it holds spaces or unusual characters", "Copy it again.")
    return HfApi(token=token)


def _check_card(files: list[Outgoing], repo_type: RepoType) -> None:
    """The commit checks the card too, but by then a new repository would have been made, and would stay empty."""
    for file in files:
        if file.name == "README.md":
            with file.open() as stream:
                text = stream.read().decode(errors="replace")
            try:
                card = RepoCard(text)
            except (yaml.YAMLError, ValueError) as error:
                what = f"its front matter is not valid YAML ({getattr(error, 'problem', error)})"
                raise InputError("The card", what, "Correct the lines between the two ---.") from None
            _patiently(functools.partial(card.validate, repo_type))


def _make_room(api: HfApi, repo: str, repo_type: RepoType, destination: Destination, names: set[str]) -> list[str]:
    """Create the repository, or check that the existing one may be written. Returns the files that must go."""
    sdk = "gradio" if repo_type == "space" else None
    try:
        _patiently(lambda: api.create_repo(repo, repo_type=repo_type, private=not destination.public, space_sdk=sdk))
        return []
    except HfHubHTTPError as error:
        # An account may write to a repository that its token (403) or its plan (402) would not let it create.
        status = error.response.status_code
        if status != 409 and not (status in (402, 403) and api.repo_exists(repo, repo_type=repo_type)):
            raise
    existing: Any = _patiently(lambda: api.repo_info(repo, repo_type=repo_type))
    if existing.private == destination.public:
        state, fix = ("private", "Drop --public") if existing.private else ("public", "Add --public")
        raise InputError(repo, f"exists and is {state}", f"{fix}, choose another name, or change that on the Hub.")
    held = {file.rfilename for file in existing.siblings or []}
    has_weights = any(name.endswith(".safetensors") for name in names)
    stale = sorted(name for name in held - names if has_weights and _LOADED_WITH_WEIGHTS.fullmatch(name))
    if (lost := sorted(held & names) + stale) and not destination.overwrite:
        listed = ", ".join(lost[:8]) + (f" and {len(lost) - 8} more" if len(lost) > 8 else "")
        raise InputError(repo, f"exists, and this would overwrite {listed}", "Add --overwrite, or choose another name.")
    return stale


def _patiently(request: Callable[[], T]) -> T:
    """Try again after a rate limit, a server error or a dropped connection. Large files that arrived are not resent."""
    for usual_wait in RETRY_WAITS:
        try:
            return request()
        except (httpx2.HTTPError, RuntimeError) as error:
            cause, wait = _cause(error), usual_wait
            if isinstance(cause, HfHubHTTPError) and _is_passing(cause.response):
                wait = _asked_wait(cause.response) or wait
            elif not isinstance(cause, httpx2.TransportError):
                raise
            if wait > LONGEST_WAIT:
                raise
            log.warning("The Hub is busy or out of reach. Trying again in %d s.", wait)
            time.sleep(wait)
    return request()


def _cause(error: BaseException) -> BaseException:
    """The client wraps what goes wrong with a large file."""
    return error.__cause__ if isinstance(error, RuntimeError) and error.__cause__ else error


def _is_passing(response: httpx2.Response) -> bool:
    return response.status_code == 429 or response.status_code >= 500


def _asked_wait(response: httpx2.Response) -> int:
    if (seconds := response.headers.get("Retry-After", "")).isdigit():
        return int(seconds)
    limit = parse_ratelimit_headers(response.headers)
    return limit.reset_in_seconds if limit and not limit.remaining else 0


@contextmanager
def _explained(where: str, repo_type: RepoType = "model") -> Iterator[None]:
    try:
        yield
    except OfflineModeIsEnabled:
        raise InputError("HF_HUB_OFFLINE", "it is set, so the Hub can't be reached", "Unset it.") from None
    except (httpx2.HTTPError, RuntimeError, ConnectionError, ValueError) as error:
        cause = _cause(error)
        if isinstance(cause, HfHubHTTPError):
            raise _refusal(where, cause, repo_type) from None
        if isinstance(cause, ValueError):  # such as a card whose front matter the Hub rejects
            raise InputError(where, " ".join(str(cause).split()), "Correct that and push again.") from None
        raise Failure(f"The connection to the Hub failed ({cause}). Check the network and push again.") from None


def _refusal(where: str, error: HfHubHTTPError, repo_type: RepoType) -> Exception:
    status, reason = error.response.status_code, " ".join((error.server_message or "no reason given").split())
    if status == 401:
        return InputError("Hub token", "the Hub does not accept it", f"{_NEW_TOKEN}.")
    if status == 402:
        fix = "A new Gradio Space needs PRO, or a paid organization as its owner. A Space that exists can be updated."
        return InputError(where, f"the Hub asks for a paid plan ({reason})", fix if repo_type == "space" else _BILLING)
    if status in (403, 404):
        return InputError(where, f"this token may not write there ({reason})", f"Check the owner. {_NEW_TOKEN}.")
    if status == 429:
        minutes = -(-_asked_wait(error.response) // 60)
        return Failure(f"The Hub's rate limit is reached. Push again in {minutes or 'a few'} minutes.")
    return Failure(f"The Hub answered with error {status} ({reason}). Nothing was committed.")
