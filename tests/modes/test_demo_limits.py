"""The demo's limits of room and time, made small."""

import pkgutil
import threading
from contextlib import closing
from dataclasses import replace

import pytest

from workbench.demo.limits import Limits
from workbench.demo.line import Line
from workbench.demo.service import Demo
from workbench.errors import Failure, InputError

FIRST, SECOND, THIRD = (digit * 32 for digit in "123")


def test_a_line_is_bounded_and_takes_turns():
    line, go, order = Line(3), threading.Event(), []
    jobs = [line.join(go.wait), line.join(lambda: order.append("left")), line.join(lambda: order.append("third"))]
    assert [line.ahead_of(job) for job in jobs] == [0, 1, 2]
    with pytest.raises(Failure, match="all 3 places in the queue are taken"):
        line.join(print)
    assert jobs[1].cancel() and line.ahead_of(jobs[2]) == 1
    last = line.join(lambda: order.append("fourth"))
    go.set()
    last.result()
    assert order == ["third", "fourth"]


class Here:
    """In place of a subprocess, whose start would be most of this test."""

    def call(self, function, *arguments):
        return pkgutil.resolve_name(function)(*arguments)

    def close(self):
        pass


def test_time_and_room_run_out(tiny_model, tmp_path):
    with closing(Demo(str(tiny_model), tmp_path, Limits(visitors=2, training_seconds=0))) as demo:
        real, demo._subprocesses = demo._subprocesses, dict.fromkeys(demo._subprocesses, Here())
        for key in (FIRST, SECOND):
            demo.use_sample(key, "pirate-chat")
        with pytest.raises(Failure, match="the demo is full"):
            demo.use_sample(THIRD, "pirate-chat")
        first, second = demo.find(FIRST), demo.find(SECOND)
        second.job.result()

        go = threading.Event()
        demo._lines["train"].join(go.wait)
        for key in (FIRST, SECOND):
            demo.train(key, 30)
        with pytest.raises(InputError, match="still under way"):
            demo.train(SECOND, 30)
        demo.stop(SECOND)
        go.set()
        first.job.result()
        assert "time for one run is over, at step 1" in first.run.status().message and first.archive.is_file()
        assert second.job.cancelled() and not second.run

        demo.limits, demo._subprocesses = replace(demo.limits, job_seconds=0.5), real
        demo.train(SECOND, 30)
        second.job.result()
        assert "more time or memory than the demo has" in second.error

        (tmp_path / "files" / "only uploaded").mkdir()
        demo.expire()
        assert demo.find(FIRST) and first.archive.is_file() and len(list(tmp_path.glob("files/*"))) == 2
        demo.limits = replace(demo.limits, lifetime_seconds=-1)
        demo.expire()
        assert not demo.find(FIRST) and not list(tmp_path.glob("*/*"))
