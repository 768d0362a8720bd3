import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.taught import CALL, GREETING, TOOLS, write_rows
from workbench.cli import main
from workbench.config.chat import LoadSettings, ReplySettings
from workbench.config.teacher import TeacherSettings
from workbench.errors import Failure, InputError
from workbench.inference.model import Model
from workbench.inference.server import Server
from workbench.inference.source import find_source
from workbench.teacher import destination, open_teacher
from workbench.teacher.request import CUT_OFF, TOO_LONG, TeacherRequest, text_field

SOON = {"retry-after-ms": "1"}


def question(text, **more):
    return TeacherRequest([{"role": "user", "content": text}], **more)


def ask(teacher, requests, key=None, engine="auto", **settings):
    with open_teacher(teacher, TeacherSettings(**settings), engine, key) as opened:
        return opened.ask([question(text) if isinstance(text, str) else text for text in requests], "Asking")


def texts(answers):
    return [answer.message["content"] for answer in answers]


def test_requests_run_side_by_side_and_answers_keep_their_order(stand_in):
    together = threading.Barrier(4, timeout=30)
    stand_in.reply = lambda text: (together.wait(), text.upper())[1]
    assert texts(ask(stand_in.address, "abcdefgh", teacher_requests=4)) == list("ABCDEFGH")
    assert {request["model"] for request in stand_in.requests} == {"stand-in"}


def test_it_waits_out_a_rate_limit_and_tries_again_after_other_faults(stand_in):
    stand_in.faults = ["drop", (429, "slow down", {"Retry-After": "1"}), (503, "busy", SOON)]
    assert texts(ask(stand_in.address, "a")) == ["A"]
    assert len(stand_in.times) == 4 and stand_in.times[2] - stand_in.times[1] >= 1


def test_a_silent_server_is_given_up(stand_in):
    stand_in.faults = [3]
    with pytest.raises(Failure, match="Raise --teacher-timeout"):
        ask(stand_in.address, "a", teacher_timeout=0.2, teacher_retries=0, teacher_model="m")


def test_a_failed_job_goes_on_without_paying_twice(stand_in):
    stand_in.faults = [None, None, (500, "down", SOON), (500, "down", SOON)]
    with pytest.raises(Failure, match=r"keeps failing .*down"):
        ask(stand_in.address, "abcde", teacher_requests=1, teacher_retries=1)
    stand_in.requests.clear()
    assert texts(ask(stand_in.address, "abcde")) == list("ABCDE")
    assert sorted(request["messages"][0]["content"] for request in stand_in.requests) == list("cde")
    ask(stand_in.address, "a", teacher_model="second")
    assert len(stand_in.requests) == 4


def test_a_killed_command_goes_on(stand_in, tmp_path, capsys):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": letter} for letter in "abcdef"])
    words = ["data", "generate", str(prompts), "--teacher", stand_in.address, "--name", "n", "--teacher-requests", "1"]
    reached, killed = threading.Event(), threading.Event()

    def stall_at_e(text):
        if text == "e":
            reached.set(), killed.wait(120)
        return text.upper()

    stand_in.reply = stall_at_e
    with subprocess.Popen([sys.executable, "-m", "workbench", *words]) as process:
        assert reached.wait(120)
        killed.wait(1)  # the answer before it is being stored
        process.kill()
    killed.set(), stand_in.requests.clear()
    assert main(words) == 0 and capsys.readouterr().out == "n\n"
    assert [request["messages"][0]["content"] for request in stand_in.requests] == ["e", "f"]


def test_only_the_given_key_is_sent_and_it_is_kept_nowhere(stand_in, monkeypatch, workbench_home):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, "for-another-service")
    ask(stand_in.address, "a")
    monkeypatch.setenv("WORKBENCH_TEACHER_KEY", "made-up-key")
    ask(stand_in.address, "b")
    assert [headers["Authorization"] for headers in stand_in.headers] == [None, "Bearer made-up-key"]
    assert "for-another-service" not in "".join(map(str, stand_in.headers))
    stand_in.faults = [(401, "made-up-key is wrong")]
    with pytest.raises(InputError, match="refuses the key") as refused:
        ask(stand_in.address, "c")
    stored = b"".join(file.read_bytes() for file in workbench_home.rglob("*") if file.is_file())
    assert stored and b"made-up-key" not in stored and "made-up-key" not in str(refused.value)


def test_a_fault_of_one_request_ends_only_that_one(stand_in):
    stand_in.faults = [(400, "Use max_completion_tokens"), (400, "This model's maximum context length is 9 tokens")]
    stand_in.finish = "length"
    assert [answer.fault for answer in ask(stand_in.address, "ab", teacher_requests=1)] == [TOO_LONG, CUT_OFF]
    assert "max_tokens" not in stand_in.requests[-1]


def test_where_requests_go():
    assert [destination(name) for name in ("my/model", "http://localhost:1/v1")] == [None, None]
    assert destination("https://teacher.invalid/v1") == "teacher.invalid"
    for address in ("ftp://teacher.invalid", "http://", "http://a:b/", "https://me:secret@teacher.invalid/v1"):
        with pytest.raises(InputError) as refused:
            destination(address)
        assert "secret" not in str(refused.value)


def check_a_real_teacher(teacher, **settings):
    form = TeacherRequest.form("Hello", {"word": text_field(5), "vote": {"type": "string", "enum": ["A", "B"]}})
    requests = ["Hello", question("Weather?", tools=TOOLS), form, "far too long " * 3000]
    greeting, call, filled, long = ask(teacher, requests, teacher_max_tokens=120, **settings)
    assert greeting.message["content"] == GREETING
    assert [made["function"] for made in call.message["tool_calls"]] == [CALL["function"]]
    assert filled.filled(form)["vote"] in ("A", "B")
    assert long.fault == TOO_LONG


def test_a_local_model_teaches(taught, engine_name):
    check_a_real_teacher("taught", engine=engine_name)


def test_our_own_server_teaches(taught):
    server, owner = Server("127.0.0.1", 0, "key", ReplySettings()), ThreadPoolExecutor(1)
    serving = owner.submit(server.serve, owner.submit(Model, find_source(taught), LoadSettings()).result(), "taught")
    try:
        check_a_real_teacher(server.address, key="key")
    finally:
        server.stop(), serving.result(), server.close()
