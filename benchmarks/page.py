"""How soon the page is up, how much memory it takes, and how soon it shows a step: `python -m benchmarks.page`.

Needs Chromium and Playwright. The steps are written here, through the run folder, as a worker writes them.
"""

import argparse
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from playwright.sync_api import Page, sync_playwright

from workbench.config.train import TrainConfig
from workbench.runs.store.folder import Run

_FRAMEWORKS = {"torch", "mlx", "transformers"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20, help="How many new steps are timed.")
    parser.add_argument("--earlier", type=int, default=2000, help="How many steps the run has taken before.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, sync_playwright() as playwright:
        os.environ["WORKBENCH_HOME"] = home
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        served, drawn = [], []
        for _ in range(arguments.starts):
            with browser.new_page() as page:
                start = time.perf_counter()
                with _app() as (address, _process):
                    urllib.request.urlopen(address).close()
                    served.append(time.perf_counter() - start)
                    page.goto(address)
                    _wait_for(page, "Data")
                    drawn.append(time.perf_counter() - start - served[-1])
        _report("From the command until the page is served", served)
        _report("From then until a new browser takes clicks", drawn)

        imports = Path(home) / "imports"
        with _app(imports) as (address, process), browser.new_page() as page:
            page.set_default_timeout(120_000)
            page.goto(address)
            _wait_for(page, "Data")
            page.get_by_role("button", name="Start with a sample").click()
            page.get_by_role("button", name="Next: train on this").wait_for()
            _report("From a step's record until it is shown", _delays(page, arguments.earlier, arguments.steps))
            memory = [process.memory_info().rss]
            for tab in ("Runs", "Chat", "Evaluate", "Publish"):
                _open(page, tab)
                memory.append(process.memory_info().rss)
        print(f"Memory of the page's process, after a sample, that run and every tab: {max(memory) / 1e6:.0f} MB")
        imported = set(re.findall(r"\| +(\w+)", imports.read_text()))
        print(f"Of {len(imported)} imported packages, frameworks: {', '.join(imported & _FRAMEWORKS) or 'none'}")


@contextmanager
def _app(imports: Path | None = None) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, *(["-X", "importtime"] if imports else []), "-m", "workbench", "ui", "--no-browser"]
    with (
        (imports or Path(os.devnull)).open("w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        try:
            assert process.stdout
            yield re.findall(r"http://\S+", process.stdout.readline())[0], psutil.Process(process.pid)
        finally:
            process.kill()


def _delays(page: Page, earlier: int, steps: int) -> list[float]:
    run, delays = Run.create(TrainConfig(model="owner/model", data=("chats.jsonl",))), []
    names = ("loss", "lr", "grad_norm", "tokens", "seconds", "peak_memory")

    def take(step: int) -> None:
        run.metrics_journal.append({"step": step} | {name: 1 + random.random() for name in names})

    def announce(step: int) -> None:
        run.update_status(state="running", phase="train", step=step, steps=earlier + steps)
        shown = "text => document.getElementById('run-state').textContent.includes(text)"
        page.wait_for_function(shown, arg=f"Step{step:,} of")

    with run.lock():
        for step in range(1, earlier + 1):
            take(step)
        _open(page, "Train")
        announce(earlier)
        for step in range(earlier + 1, earlier + steps + 1):
            time.sleep(0.5 + random.random())  # at any moment between two of the page's looks
            start = time.perf_counter()
            take(step)
            announce(step)
            delays.append(time.perf_counter() - start)
    return delays


def _open(page: Page, tab: str) -> None:
    page.get_by_role("tab", name=tab, exact=True).click()
    _wait_for(page, tab)


def _wait_for(page: Page, tab: str) -> None:
    page.wait_for_function("tab => location.search.includes(`tab=${tab}`) && !document.body.dataset.opening", arg=tab)


def _report(what: str, seconds: list[float]) -> None:
    print(f"{what}: median {statistics.median(seconds):.2f} s, slowest of {len(seconds)} {max(seconds):.2f} s")


if __name__ == "__main__":
    main()
