"""`workbench agent`, with a stand-in program that reads its settings as each agent's documentation describes.

The last test uses the real pi and Codex, where they are installed.
"""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.taught import GREETING
from tests.tiny import make_model
from workbench.agents.connections import AGENTS
from workbench.cli import main
from workbench.data.logs.captures import CAPTURABLE, capture_file, read_capture

STAND_IN = """
import json, os, sys, tomllib, urllib.error, urllib.request

name, words, env = os.path.basename(sys.argv[0]), sys.argv[1:], os.environ
if words == ["--version"]:
    sys.exit(print("9.9"))
system, schema, key = env.get("SYSTEM"), {"type": "object", "properties": {}}, env.get("WORKBENCH_AGENT_KEY")
messages = [{"role": "user", "content": words[-1]}]
tool = {"name": "read", "description": "Reads", "parameters": schema}
if name == "codex":
    config = tomllib.loads("\\n".join(value for flag, value in zip(words, words[1:]) if flag == "-c"))
    provider = config["model_providers"][config["model_provider"]]
    url, key, model = provider["base_url"] + "/responses", env[provider["env_key"]], config["model"]
    plain, extra = {"input": messages}, {"instructions": system, "tools": [{"type": "function", **tool}]}
elif name == "claude":
    url = env["ANTHROPIC_BASE_URL"] + "/v1/messages?beta=true"
    key, model = env["ANTHROPIC_AUTH_TOKEN"], env["ANTHROPIC_MODEL"]
    plain = {"messages": messages, "max_tokens": 50}
    extra = {"system": system, "tools": [{"name": "read", "description": "Reads", "input_schema": schema}]}
else:
    url, model = env.get("WORKBENCH_AGENT_URL"), env.get("WORKBENCH_AGENT_MODEL")
    if name == "opencode":
        config = json.loads(env["OPENCODE_CONFIG_CONTENT"])
        provider, model = config["model"].split("/")
        url = config["provider"][provider]["options"]["baseURL"]
    url, plain = url + "/chat/completions", {"messages": messages}
    extra = {"messages": [{"role": "system", "content": system}, *messages]}
    extra["tools"] = [{"type": "function", "function": tool}]

for body in [plain, plain | extra] if system else [plain]:  # first a side request
    headers = {"authorization": f"Bearer {key}", "x-private": "a header"}
    request = urllib.request.Request(url, json.dumps(body | {"model": model}).encode(), headers)
    try:
        answer = urllib.request.urlopen(request)
        print(json.dumps({"answer": json.load(answer), "words": words, "environment": dict(env)}, ensure_ascii=False))
    except urllib.error.HTTPError as error:
        print(error.read().decode())
sys.exit(7)
"""
every_agent = pytest.mark.parametrize("agent", AGENTS)


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    for name in AGENTS:
        (tmp_path / name).write_text(f"#!{sys.executable}\n{STAND_IN}")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path


def test_the_log_readers_know_which_agents_can_be_captured():
    assert {agent.title: name for name, agent in AGENTS.items()} == CAPTURABLE


@every_agent
def test_run_connects_the_agent_and_gives_it_no_real_key(agent, taught, stand_ins, capfd, caplog, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "WORKBENCH_API_KEY"):
        monkeypatch.setenv(name, "real-secret")
    capfd.readouterr()
    assert main(["agent", "run", agent, "taught", "--max-tokens", "40", "--", "--picture", "Hello"]) == 7
    printed = capfd.readouterr().out
    assert GREETING in printed and "real-secret" not in printed
    words = json.loads(printed)["words"]
    assert words[-2:] == ["--picture", "Hello"]
    assert not any(word in printed for word in ("approval_policy", "sandbox_mode", "permission", "bypass"))
    assert "without asking" in caplog.text


@every_agent
def test_config_prints_a_line_that_a_shell_can_run(agent, start, stand_ins, capsys, monkeypatch):
    port = str(start(key="sesame")[0].base_url.port)
    capsys.readouterr()
    assert main(["agent", "config", agent, "taught", "--port", port, "--", "Hello"]) == 0
    serve, line = capsys.readouterr().out.split("\n\n")
    assert serve.endswith(f"workbench serve taught --port {port} --context-length 8192")
    monkeypatch.setenv("WORKBENCH_API_KEY", "sesame")
    assert GREETING in subprocess.run(["/bin/sh", "-c", line], capture_output=True, text=True).stdout


@every_agent
def test_capture_keeps_the_prompt_and_tools_and_nothing_private(agent, stand_ins, capsys, monkeypatch):
    monkeypatch.setenv("SYSTEM", "Be careful. The key is hf_" + "aB3dE6" * 6)
    assert main(["agent", "capture", agent, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tools"] == ["read"]
    path = capture_file(AGENTS[agent].title)
    found = read_capture(path)
    assert (found.system, found.version) == (["Be careful. The key is [REDACTED]"], "9.9")
    function = {"name": "read", "description": "Reads", "parameters": {"type": "object", "properties": {}}}
    assert found.tools == [{"type": "function", "function": function}]
    assert "header" not in path.read_text() and "Bearer" not in path.read_text()


def test_an_agent_that_is_missing_or_sends_no_tools_gets_one_message(stand_ins, capsys):
    assert main(["agent", "capture", "pi"]) == 1
    assert "sent no request with tools" in capsys.readouterr().err
    (stand_ins / "pi").unlink()
    assert main(["agent", "run", "pi", str(stand_ins)]) == 2
    assert "npm install -g @earendil-works/pi-coding-agent" in capsys.readouterr().err


@pytest.mark.thorough
@pytest.mark.parametrize("agent", ["pi", "codex"])
def test_the_real_agent_is_captured_and_answered(agent, tmp_path, workbench_home):
    """Asked for by name, since it starts a program that is installed on this machine. Its home is empty."""
    if agent not in os.environ.get("REAL_AGENTS", "").split() or not shutil.which(agent):
        pytest.skip(f"install {agent}, and name it in REAL_AGENTS")

    model = make_model(tmp_path / "model", max_position_embeddings=65536)
    environment = {name: os.environ[name] for name in ("PATH", "WORKBENCH_HOME")} | {"PYTHONPATH": os.getcwd()}  # noqa: PTH109
    environment |= {"HOME": str(tmp_path), "PI_OFFLINE": "1", "PI_TELEMETRY": "0"}
    quiet = ["-c", "check_for_update_on_startup=false", "-c", "analytics.enabled=false"] if agent == "codex" else []

    def workbench(*words):
        command = [sys.executable, "-m", "workbench", "agent", *words]
        subprocess.run(command, cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL, check=True)

    workbench("capture", agent, "--", *quiet)
    assert len(read_capture(capture_file(AGENTS[agent].title)).tools) >= 4
    ending = ["--stop", "e", "--temperature", "1"]
    workbench("run", agent, str(model), *ending, "--", *AGENTS[agent].ask_once, *quiet, "Hello")
    assert "tokens in" in (workbench_home / "agent-server.log").read_text()
