"""One session of each agent: its log, and the route and body of the request that got the log's last reply."""

import json

from tests.reading import agent_logs as logs
from tests.taught import TOOLS

WEATHER = TOOLS[0]["function"]
CITIES = {"c1": "Oslo", "c2": "Lima"}
SKIES = {"c1": "rain", "c2": "sun"}


def codex():
    """Several system and user messages in a row, and a system message in the middle."""
    said = [
        ("developer", "Ask first."),
        ("user", "<environment_context>"),
        ("user", "Weather?"),
        ("assistant", "On it."),
    ]
    lines = [logs.codex_says(role, words) for role, words in said]
    for call, city in CITIES.items():
        arguments = json.dumps({"city": city})
        lines.append(
            logs.codex("response_item", type="function_call", name="weather", arguments=arguments, call_id=call)
        )
    for call, sky in SKIES.items():
        lines.append(logs.codex("response_item", type="function_call_output", call_id=call, output=sky))
    later = [("assistant", "Mixed."), ("developer", "Never ask."), ("user", "And now?")]
    lines += [logs.codex_says(role, words) for role, words in later]
    body = {"instructions": "rules", "input": [line["payload"] for line in lines], "max_output_tokens": 1}
    log = [*logs.CODEX_START[:2], *lines, logs.codex_says("assistant", "The same.")]
    return log, "/responses", body | {"tools": [{"type": "function", **WEATHER}]}


def pi():
    """A command that the user ran is a message before the request."""
    log = [
        logs.PI[0],
        logs.pi("1", None, "system", "rules"),
        logs.pi("2", "1", "bashExecution", None, command="ls"),
        logs.pi("3", "2", "user", [logs.text("Weather?")]),
        logs.pi("4", "3", "assistant", [logs.text("Where?")]),
    ]
    said = [("system", "rules"), ("user", "Ran `ls`\n(no output)"), ("user", "Weather?")]
    messages = [{"role": role, "content": [logs.text(words)]} for role, words in said]
    return log, "/chat/completions", {"messages": messages, "tools": TOOLS, "max_tokens": 1}


def claude_code():
    """Lines of the log are blocks of one message, and the second call finishes first."""
    calls = [block for call, city in CITIES.items() for block in logs.use(call, "weather", city=city)]
    results = [block for call, sky in reversed(SKIES.items()) for block in logs.used(call, sky)]
    snapshot = {"type": "prompt_snapshot", "cliPrefix": "You help.", "systemPrompt": ["rules"]}
    log = [
        logs.claude("u1", None, "user", "Weather?"),
        {"type": "attachment", "uuid": "s", "parentUuid": "u1", "attachment": snapshot},
        logs.claude("u2", "s", "user", "In both."),
        logs.claude("a1", "u2", "assistant", calls),
        logs.claude("r1", "a1", "user", results[:1]),
        logs.claude("r2", "r1", "user", results[1:]),
        logs.claude("a2", "r2", "assistant", [logs.text("Mixed.")]),
    ]
    said = [("user", [logs.text("Weather?"), logs.text("In both.")]), ("assistant", calls), ("user", results)]
    body = {
        "system": [logs.text("You help."), logs.text("rules")],
        "messages": [{"role": role, "content": blocks} for role, blocks in said],
        "tools": [{"name": "weather", "input_schema": WEATHER["parameters"]}],
    }
    return log, "/messages", body | {"max_tokens": 1}
