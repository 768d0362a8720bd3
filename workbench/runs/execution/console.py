"""What a run prints: a progress bar on a terminal, lines elsewhere, and a copy of both streams in its log."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO, cast

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from workbench.terminal import ProgressBar
from workbench.training.objectives import OBJECTIVES
from workbench.units import size

log = logging.getLogger(__name__)

_LINE_SECONDS = 2.0
_PROGRESS = dict.fromkeys(["loss", "accuracy", *(objective.headline for objective in OBJECTIVES.values()), "kl"])
_SHOWN = (*_PROGRESS, *(f"val_{name}" for name in _PROGRESS))


class Console:
    def __init__(self, log_path: Path) -> None:
        self._log_path, self._stderr = log_path, sys.stderr
        self.bar, self._last_line = ProgressBar(), 0.0

    @contextmanager
    def capture(self) -> Iterator[None]:
        ours = logging.getLogger("workbench")
        with ExitStack() as stack:
            if ours.level == logging.NOTSET:
                ours.setLevel(logging.INFO)
                stack.callback(ours.setLevel, logging.NOTSET)
            stack.enter_context(logging_redirect_tqdm())
            stack.enter_context(self.bar)
            if not writes_to(sys.stderr, self._log_path):  # as a job in the background does
                copy = logging.StreamHandler(_Tee(None, self._log_path))
                logging.getLogger().addHandler(copy)
                stack.callback(logging.getLogger().removeHandler, copy)
                for redirect, stream in ((redirect_stdout, sys.stdout), (redirect_stderr, sys.stderr)):
                    tee = stack.enter_context(redirect(cast(TextIO, _Tee(stream, self._log_path))))
                    stack.callback(setattr, tee, "path", None)  # a library may have kept the stream
            yield

    def note(self, text: str) -> None:
        """Write to the log what the caller is about to print after the capture."""
        if not writes_to(self._stderr, self._log_path):
            _Tee(None, self._log_path).write(text + "\n")

    def announce(self, text: str) -> None:
        self.bar.close()
        log.info("%s", text)

    def step(self, metrics: dict[str, Any], steps: int, seconds_left: float) -> None:
        values = ", ".join(f"{name} {metrics[name]:.4f}" for name in _SHOWN if name in metrics)
        speed, memory = metrics["tokens"] / metrics["seconds"], size(metrics["peak_memory"])
        text = f"{tqdm.format_interval(seconds_left)} left, {values}, {speed:,.0f} tokens/s, {memory}"
        if "start_val_loss" in metrics:
            shown = (f"{name} {metrics[f'start_{name}']:.4f}" for name in _SHOWN if f"start_{name}" in metrics)
            log.info("Before training: %s", ", ".join(shown))
        on_bar = self.bar.draw(metrics["step"], steps, "{n}/{total} |{bar:12}| " + text)
        line, notable = f"Step {metrics['step']}/{steps}: {text}", "val_loss" in metrics or metrics["step"] == steps
        if notable or time.monotonic() - self._last_line > _LINE_SECONDS:
            self._last_line = time.monotonic()
            if on_bar and not notable:
                self.note(line)
            else:
                log.info("%s", line)


class _Tee:
    def __init__(self, stream: TextIO | None, path: Path | None) -> None:
        self.stream, self.path = stream, path

    def write(self, text: str) -> int:
        if self.path:
            with suppress(OSError), self.path.open("a", encoding="utf-8", errors="replace") as file:  # a full disk
                file.write(text)
        return self.stream.write(text) if self.stream else len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def writes_to(stream: TextIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(stream.fileno()), path.stat())
    except (OSError, ValueError):
        return False
