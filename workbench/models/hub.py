"""Downloading from the Hugging Face Hub, with progress, through a dropped connection, and until told to stop.

The Hub's client downloads in threads and in native code, neither of which can be interrupted. So it runs in a
subprocess, and progress reaches the listener in the caller's own thread, where an exception ends the download.
"""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm

from workbench import units
from workbench.errors import Failure, InputError
from workbench.progress import OnProgress, Progress
from workbench.subprocesses import Subprocess

TASK = "Downloading"  # how each of its tasks begins
PATIENCE = 600  # seconds without a byte, after which a download that had begun is given up
_REPORT_SECONDS, _RETRY_SECONDS = 0.2, 2
_CHUNK_BYTES = 2**18  # progress moves by this much, and a dropped connection loses no more
_ABANDONED_SECONDS = 3600


def download(repo: str, patterns: Sequence[str], on_progress: OnProgress, revision: str | None = None) -> Path:
    """The folder in the Hub's cache that holds the repository's top-level files which match `patterns`."""
    from huggingface_hub import constants

    request = {"repo_id": repo, "revision": revision, "allow_patterns": list(patterns), "ignore_patterns": "*/*"}
    request["cache_dir"] = constants.HF_HUB_CACHE
    with Subprocess() as child, closing(child.stream(_download_here, request, PATIENCE)) as reports:
        for report in reports:
            if isinstance(report, Progress):
                on_progress(report)
    return report


def cached(repo: str, patterns: Sequence[str], revision: str | None = None) -> Path | None:
    """The folder of an earlier download, unless a file that matches `patterns` is known to be missing from it."""
    from huggingface_hub import errors, snapshot_download

    options: dict[str, Any] = {"allow_patterns": list(patterns), "ignore_patterns": "*/*", "local_files_only": True}
    with _hub_errors(repo), suppress(errors.LocalEntryNotFoundError, errors.IncompleteSnapshotError):
        return Path(snapshot_download(repo, revision=revision, **options))
    return None


def _download_here(request: dict[str, Any], patience: float) -> Iterator[Progress | Path]:
    """The subprocess's part. Yields progress at a steady pace, also while nothing arrives, and then the folder."""
    from huggingface_hub import constants, get_session, snapshot_download
    from huggingface_hub.utils import disable_progress_bars, logging

    disable_progress_bars()
    logging.set_verbosity_error()  # each of the client's retries would print an address
    constants.DOWNLOAD_CHUNK_SIZE = _CHUNK_BYTES
    transfer = _Transfer(request, patience)
    get_session().event_hooks["request"].append(transfer.hold_until_online)

    def fetch() -> Path:
        # Without the network at the start, the user is told at once.
        files = snapshot_download(**request, dry_run=True)
        transfer.missing = {Path(file.local_path): file.file_size for file in files if file.will_download}
        return transfer.run()

    fetching = ThreadPoolExecutor(1).submit(fetch)
    try:
        while not wait([fetching], _REPORT_SECONDS).done:
            yield transfer.progress()
        with _hub_errors(request["repo_id"]):
            folder = fetching.result()
        yield transfer.progress()
        yield folder
    finally:
        _remove_partial_files(Path(request["cache_dir"]))


class _Transfer:
    """Fetches the missing files, and counts their bytes."""

    def __init__(self, request: dict[str, Any], patience: float) -> None:
        self.missing: dict[Path, int] = {}  # each file's size
        self._request, self._patience = request, patience
        self._counters: list[tqdm] = []
        self._earlier_bytes = 0  # of the files that earlier attempts finished
        self._most_bytes, self._last_arrival = 0, time.monotonic()
        self._offline = False

    def progress(self) -> Progress:
        task, total = f"{TASK} {self._request['repo_id']}", sum(self.missing.values())
        # The client counts both what has arrived and what is written. Either may be ahead.
        done = self._earlier_bytes + max((counter.n for counter in self._counters), default=0)
        if done > self._most_bytes:
            self._most_bytes, self._last_arrival, self._offline = done, time.monotonic(), False
        if self._offline:
            task += ": the connection dropped, waiting for the network"
        elif total:
            task += f" ({units.size(total)})"
        return Progress(task, min(done, total), total or None)

    def run(self) -> Path:
        """Start the client again whenever it gives up. Files that are whole are not fetched twice."""
        from huggingface_hub import snapshot_download

        counters = self._counters

        class Counter(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"disable": False})
                if self.unit == "B":
                    counters.append(self)

            def display(self, *arguments: Any, **options: Any) -> None:
                pass

            def close(self) -> None:
                pass

        self._last_arrival = time.monotonic()
        while True:
            try:
                folder = Path(snapshot_download(**self._request, tqdm_class=Counter))
                if all(path.exists() for path in self.missing):  # offline, the client may return what it has so far
                    return folder
            except Exception as error:
                if not _may_pass(error):
                    raise
            self._wait()
            counters.clear()
            self._earlier_bytes = sum(size for path, size in self.missing.items() if path.exists())

    def hold_until_online(self, request: Any) -> None:
        """Keep the client's request for the rest of a file back until the Hub answers again.

        The client itself would try for five seconds, and then discard what it has of that file.
        """
        import httpx2
        from huggingface_hub import constants

        while "range" in request.headers:
            with suppress(httpx2.TransportError):
                httpx2.head(constants.ENDPOINT, timeout=10)
                self._offline = False
                return
            self._wait()

    def _wait(self) -> None:
        if time.monotonic() - self._last_arrival > self._patience:
            raise Failure(
                f"The download of {self._request['repo_id']} broke off, and nothing has arrived for "
                f"{units.duration(self._patience)}. Check the network and try again: whole files are kept."
            )
        self._offline = True
        time.sleep(_RETRY_SECONDS)


def _may_pass(error: Exception) -> bool:
    """Whether the network or the Hub failed, rather than the request or the disk."""
    import httpx2
    from huggingface_hub import errors

    cause = _cause(error)
    if isinstance(cause, errors.HfHubHTTPError):
        return cause.response.status_code == 429 or cause.response.status_code >= 500
    if "os error 28" in str(cause):  # a full disk, as Xet's native code reports it
        return False
    # Xet's other failures are RuntimeErrors.
    return isinstance(cause, errors.LocalEntryNotFoundError | ConnectionError | httpx2.TransportError | RuntimeError)


def _remove_partial_files(cache: Path) -> None:
    """Those of this process, and any that a killed one left. The client never goes on with them."""
    open_files = {Path(file.path) for file in psutil.Process().open_files()}
    for path in cache.resolve().glob("models--*/blobs/*.incomplete"):
        with suppress(OSError):
            if path in open_files or time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def _cause(error: BaseException) -> BaseException:
    """The client wraps the Hub's answer in errors of its own, such as "not found in the cache"."""
    from huggingface_hub import errors

    while error.__cause__ and isinstance(error, errors.DryRunError | errors.LocalEntryNotFoundError):
        error = error.__cause__
    return error


@contextmanager
def _hub_errors(model: str) -> Iterator[None]:
    import httpx2
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:
        cause = _cause(error)
        status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
        unreachable = errors.DryRunError | errors.LocalEntryNotFoundError | ConnectionError | httpx2.TransportError
        if isinstance(cause, errors.GatedRepoError):
            what, fix = "is gated", f"Accept its terms at https://huggingface.co/{model}, then run `hf auth login`."
        elif isinstance(cause, errors.RevisionNotFoundError):
            what, fix = "no longer has the revision that is needed", "Give a folder that holds that revision."
        elif isinstance(cause, errors.HFValidationError) or status in (401, 403, 404):
            what = "is not a folder here, and the Hub offers no model of that name"
            fix = "Check the spelling; for a private model, run `hf auth login`."
        elif status or isinstance(cause, unreachable):
            what = "is not downloaded, and the Hub can't be reached"
            fix = "Check the network and HF_HUB_OFFLINE, or give a model's folder."
        elif isinstance(cause, OSError | RuntimeError):
            what, fix = f"can't be downloaded ({cause})", "Free some disk space, or point HF_HOME at another folder."
        else:
            raise
        raise InputError(model, what, fix) from None
