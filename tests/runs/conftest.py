import threading
from contextlib import suppress

import psutil
import pytest

from tests.runs.helpers import QUICKEST_ENGINE, exit_status, start_process
from workbench.config.train import TrainConfig
from workbench.runs import queue
from workbench.runs.queue import dispatcher
from workbench.runs.store.folder import Run


@pytest.fixture
def config(tiny_model):
    small = {"rank": 4, "lr": 1e-2, "batch_size": 4, "steps": 6, "eval_every": 3, "val_fraction": 0.04}
    return TrainConfig(model=tiny_model, data="pirate-chat", engine=QUICKEST_ENGINE, dtype="float32", **small)


@pytest.fixture
def forked_queue(monkeypatch):
    """The real queue, without the seconds that new processes spend on imports. Yields its jobs so far."""
    dispatchers, jobs = [], []

    def start_dispatcher():
        dispatchers.append(threading.Thread(target=dispatcher.dispatch, daemon=True))
        dispatchers[-1].start()

    def run_in_subprocess(ticket):
        jobs.append(process := start_process(dispatcher.run_job, ticket, output=Run(ticket.job).log_path))
        return exit_status(process)

    monkeypatch.setattr(queue, "_start_dispatcher", start_dispatcher)
    monkeypatch.setattr(dispatcher, "_run_in_subprocess", run_in_subprocess)
    yield jobs
    for ticket in queue.tickets():
        ticket.take()
    for process in jobs:
        process.kill()
    for thread in dispatchers:
        thread.join()


@pytest.fixture(autouse=True)
def no_job_outlives_its_test(workbench_home):
    """A detached job is nobody's child, but it carries the test's own home folder."""
    yield
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            ours = any(word.startswith("workbench.runs.") for word in process.cmdline())
            if ours and process.environ().get("WORKBENCH_HOME") == str(workbench_home):
                process.kill()
