import itertools
import os
import signal
import threading

import pytest

from workbench.errors import Failure, InputError
from workbench.progress import Progress
from workbench.subprocesses import Subprocess, SubprocessStopped


def report(on_progress):
    on_progress(Progress("Counting", 1, 2))
    return os.getpid()


def hang(on_progress):
    on_progress(Progress("Started"))
    threading.Event().wait()


def count():
    yield from itertools.count()


def refuse():
    raise InputError("here", "it is wrong", "Mend it.")


@pytest.fixture
def worker(monkeypatch, tmp_path):
    (tmp_path / "psutil.py").write_text("raise SystemExit('A module in the working directory was imported.')")
    monkeypatch.chdir(tmp_path)
    with Subprocess() as made:
        yield made


def test_calls_streams_and_errors_share_one_child(worker):
    seen = []
    child = worker.call("tests.test_subprocesses:report", on_progress=seen.append)
    assert child != os.getpid() and seen == [Progress("Counting", 1, 2)]
    stream = worker.stream("tests.test_subprocesses:count")
    assert list(itertools.islice(stream, 3)) == [0, 1, 2]
    stream.close()
    with pytest.raises(InputError, match=r"^here: it is wrong\. Mend it\.$"):
        worker.call("tests.test_subprocesses:refuse")
    with pytest.raises(Failure, match="ValueError"):
        worker.call("builtins:int", "x")
    assert worker.call("os:getpid") == child


def test_a_killed_child_is_reported_and_replaced(worker):
    child = worker.call("os:getpid")
    with pytest.raises(SubprocessStopped, match="lack of memory"):
        worker.call("os:kill", child, signal.SIGKILL)
    assert worker.call("os:getpid") != child


def test_closing_cancels_a_call(worker):
    with pytest.raises(SubprocessStopped, match="cancelled"):
        worker.call("tests.test_subprocesses:hang", on_progress=lambda _: threading.Thread(target=worker.close).start())


def test_a_job_that_is_cancelled_between_calls_makes_no_more(tmp_path):
    with Subprocess(reopens=False) as worker:
        worker.close()
        with pytest.raises(SubprocessStopped, match="cancelled"):
            worker.call("os:mkdir", tmp_path / "made")
    assert not (tmp_path / "made").exists()
