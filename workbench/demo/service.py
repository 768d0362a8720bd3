"""The visitors and their jobs. A visitor gives a sample's name, a file, a number and a message; never a setting."""

import logging
import re
import secrets
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.config.chat import LoadSettings, ReplySettings
from workbench.config.data import DataConfig
from workbench.config.train import TrainConfig
from workbench.data.inspection.report import Report
from workbench.demo.limits import SAMPLES, Limits
from workbench.demo.line import Line
from workbench.errors import Failure, InputError
from workbench.inference.dialogue import Dialogue, Setup, Turn
from workbench.public_names import without_paths
from workbench.replies.parsing import Tools
from workbench.runs.store.folder import Run
from workbench.subprocesses import Subprocess, SubprocessStopped

log = logging.getLogger(__name__)

_TASKS = ("data", "train", "chat")
_UPLOAD = "your-data"
_UPLOAD_SECONDS = 600  # how long a file that no job has taken is kept


@dataclass
class Visit:
    home: Path
    archive: Path  # the adapter to download
    last_action: float = field(default_factory=time.monotonic)
    data: DataConfig | None = None
    report: Report | None = None
    row: dict[str, Any] | None = None
    run: Run | None = None
    tools: Tools = None  # those of the run's data
    dialogue: Dialogue = field(default_factory=Dialogue)
    task: str = ""  # of the last job
    job: Future[None] | None = None
    error: str = ""  # why that job failed
    follower: object = None  # who is being told of the job

    @property
    def busy(self) -> bool:
        return bool(self.job and not self.job.done())


class Demo:
    """Keeps all in `folder`. The page serves `folder / "files"`, where each name is too long to guess."""

    def __init__(self, model: str, folder: Path, limits: Limits) -> None:
        self.model, self.limits, self._folder = model, limits, folder
        self._visits: dict[str, Visit] = {}
        self._samples: dict[str, tuple[Report, dict[str, Any]]] = {}  # they look the same to everyone
        self._lines = {task: Line(limits.queue) for task in _TASKS}
        self._subprocesses = {"data": Subprocess(), "train": Subprocess()}
        self._lock, self._closed = threading.RLock(), threading.Event()
        threading.Thread(target=self._keep_tidy, daemon=True).start()

    def find(self, key: str) -> Visit | None:
        """`key` is a secret that the visitor's browser made up."""
        return self._visits.get(key)

    def ahead_of(self, visit: Visit) -> int:
        return self._lines[visit.task].ahead_of(visit.job) if visit.job else 0

    def use_sample(self, key: str, name: str) -> None:
        if name not in SAMPLES:
            raise InputError("Sample", "the demo has none of that name", f"Choose from {', '.join(SAMPLES)}.")
        self._use(key, name, None)

    def use_upload(self, key: str, file: Path) -> None:
        self._use(key, _UPLOAD, file)

    def train(self, key: str, steps: object) -> None:
        """The new run takes the place of the visitor's last one."""
        if not isinstance(steps, int | float) or steps not in range(1, self.limits.steps + 1):
            raise InputError("Steps", "the demo doesn't take that many", f"Give 1 to {self.limits.steps}.")

        def job(visit: Visit) -> None:
            assert visit.data and visit.report and visit.row
            objective = "dpo" if visit.report["kind"] == "preference" else "sft"
            training = {"objective": objective, "steps": steps, "lr": 1e-3 if objective == "sft" else None}
            brief = {"batch_size": 4, "rank": 8, "val_examples": 4, "eval_every": 10, "keep_last": 1}
            config = TrainConfig.from_dict(visit.data.to_dict() | training | brief)
            visit.tools = visit.row["content"].get("tools") if visit.row["sequences"] else None
            visit.run, visit.dialogue = None, Dialogue()
            for folder in (visit.home / "runs", visit.archive.parent):
                shutil.rmtree(folder, ignore_errors=True)
            visit.run = Run(visit.home / "runs" / config.data[0])
            self._call("train", "train", visit.home, config, self.limits.training_seconds, visit.archive)

        with self._lock:
            if not (visit := self._idle(key)).report:
                raise InputError("Data", "none is chosen", "Choose a sample, or upload a file.")
            self._start(visit, "train", job)

    def stop(self, key: str) -> None:
        """Leave the queue, or stop and save."""
        visit = self.find(key)
        if visit and visit.job and not visit.job.cancel() and visit.run and visit.run.is_locked():
            visit.run.request_stop()

    def ask(self, key: str, message: object) -> None:
        most = self.limits.message_characters
        if not isinstance(message, str) or not 0 < len(message.strip()) <= most:
            raise InputError("Message", "it is empty or too long", f"Type 1 to {most} characters.")

        def job(visit: Visit) -> None:
            assert visit.run
            settings = ReplySettings(max_tokens=self.limits.reply_tokens)
            setup = Setup(str(visit.run.path), LoadSettings(), settings, "", visit.tools, compare=True)
            dialogue = visit.dialogue
            dialogue.busy = True
            try:
                dialogue.answer([*dialogue.turns, Turn({"role": "user", "content": message.strip()})], setup)
            finally:
                dialogue.busy = False

        with self._lock:
            visit = self._idle(key)
            if not (visit.run and visit.run.checkpoints()):
                raise InputError("Chat", "there is no tuned model yet", "Train one first.")
            if len(visit.dialogue.turns) >= 2 * self.limits.replies:
                raise InputError("Chat", f"the demo gives {self.limits.replies} replies in a row", "Clear it.")
            self._start(visit, "chat", job)

    def clear(self, key: str) -> None:
        with self._lock:
            self._idle(key).dialogue = Dialogue()

    def expire(self) -> None:
        """Forget the visitors whose time is over, and files that were only uploaded."""
        with self._lock:
            for key, visit in list(self._visits.items()):
                if not visit.busy and time.monotonic() - visit.last_action > self.limits.lifetime_seconds:
                    del self._visits[key]
                    for folder in (visit.home, visit.archive.parent):
                        shutil.rmtree(folder, ignore_errors=True)
            kept = {visit.archive.parent for visit in self._visits.values()}
            for path in set(self._folder.glob("files/*")) - kept:
                if time.time() - path.stat().st_mtime > min(_UPLOAD_SECONDS, self.limits.lifetime_seconds):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

    def close(self) -> None:
        self._closed.set()
        for line in self._lines.values():
            line.close()
        for subprocess in self._subprocesses.values():
            subprocess.close()

    def _use(self, key: str, name: str, upload: Path | None) -> None:
        def job(visit: Visit) -> None:
            visit.data = visit.report = visit.row = None
            config = DataConfig(model=self.model, data=(name,), max_length=self.limits.max_length, skip_bad_rows=True)
            report, visit.row = seen = self._samples.get(name) or self._call("data", "look", visit.home, config, upload)
            if not upload:
                self._samples[name] = seen
            visit.data, visit.report = config, report

        with self._lock:
            self._start(self._idle(key), "data", job)

    def _idle(self, key: str) -> Visit:
        """The visit, begun if need be. Each has one job at a time."""
        if not isinstance(key, str) or not re.fullmatch(r"[0-9a-f]{32}", key):
            raise InputError("Visit", "its key is not 32 hexadecimal digits", "Reload the page.")
        if key not in self._visits:
            if len(self._visits) >= self.limits.visitors:
                raise Failure("Sorry, the demo is full. Please come back later.")
            archive = self._folder / "files" / secrets.token_hex(16) / "adapter.zip"
            self._visits[key] = Visit(self._folder / "visits" / secrets.token_hex(16), archive)
        if (visit := self._visits[key]).busy:
            raise InputError("Demo", "your last job is still under way", "Wait for it, or stop it.")
        visit.last_action = time.monotonic()
        return visit

    def _start(self, visit: Visit, task: str, job: Callable[[Visit], None]) -> None:
        def run() -> None:
            try:
                job(visit)
            except (InputError, Failure) as error:
                visit.error = without_paths(str(error))
            except Exception:
                log.exception("A demo job failed.")
                visit.error = "Sorry, that failed. Please try again."
            visit.last_action = time.monotonic()

        visit.error = ""
        visit.job, visit.task = self._lines[task].join(run), task

    def _call(self, task: str, function: str, *arguments: Any) -> Any:
        subprocess = self._subprocesses[task]
        timer = threading.Timer(self.limits.job_seconds, subprocess.close)
        timer.daemon = True
        timer.start()
        try:
            return subprocess.call(f"workbench.demo.work:{function}", *arguments)
        except SubprocessStopped:
            raise Failure("That took more time or memory than the demo has. Try less data or fewer steps.") from None
        finally:
            timer.cancel()

    def _keep_tidy(self) -> None:
        while not self._closed.wait(min(60, self.limits.lifetime_seconds)):
            try:
                self.expire()
            except OSError as error:  # such as an upload that was moved just then
                log.warning("The demo's files could not be tidied (%s).", error)
