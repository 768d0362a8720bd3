import itertools
import os
import pkgutil
import re
import signal
import threading
from pathlib import Path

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
    raise InputError("here", "it is wrong", "Fix it.")


@pytest.fixture
def child(monkeypatch, tmp_path):
    (tmp_path / "psutil.py").write_text("raise SystemExit('A module in the working directory was imported.')")
    monkeypatch.chdir(tmp_path)
    with Subprocess() as made:
        yield made


def test_calls_streams_and_errors_share_one_child(child):
    seen = []
    pid = child.call(report, on_progress=seen.append)
    assert pid != os.getpid() and seen == [Progress("Counting", 1, 2)]
    stream = child.stream(count)
    assert list(itertools.islice(stream, 3)) == [0, 1, 2]
    stream.close()
    with pytest.raises(InputError, match=r"^here: it is wrong\. Fix it\.$"):
        child.call("tests.test_subprocesses:refuse")
    with pytest.raises(Failure, match="ValueError"):
        child.call("builtins:int", "x")
    assert child.call("os:getpid") == pid


def test_a_killed_child_is_reported_and_replaced(child):
    pid = child.call("os:getpid")
    with pytest.raises(SubprocessStopped, match="lack of memory"):
        child.call("os:kill", pid, signal.SIGKILL)
    assert child.call("os:getpid") != pid


def test_closing_cancels_a_call(child):
    with pytest.raises(SubprocessStopped, match="cancelled"):
        child.call("tests.test_subprocesses:hang", on_progress=lambda _: threading.Thread(target=child.close).start())


def test_a_job_that_is_cancelled_between_calls_makes_no_more(tmp_path):
    with Subprocess(reopens=False) as child:
        child.close()
        with pytest.raises(SubprocessStopped, match="cancelled"):
            child.call("os:mkdir", tmp_path / "made")
    assert not (tmp_path / "made").exists()


def test_an_interrupted_call_does_not_wait_for_its_function(child):
    def interrupt(progress):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        child.call(hang, on_progress=interrupt)
    assert child.call(abs, -1) == 1


def test_every_function_that_is_named_for_a_subprocess_exists():
    root = Path(__file__).parents[1]
    sources = (path.read_text() for top in ("workbench", "tabs") for path in (root / top).rglob("*.py"))
    names = {name for source in sources for name in re.findall(r'"(workbench\.[\w.]+:[\w.]+)"', source)}
    names = {name for name in names if not re.match(r"workbench\.(module|engines\.(mlx|torch|consumers))", name)}
    assert names and all(callable(pkgutil.resolve_name(name)) for name in names)
