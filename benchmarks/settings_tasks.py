"""A narrow task for a coding agent: change one setting in a file.

`python -m benchmarks.settings_tasks` writes the sample `pi-logs`, in which a script solves such tasks with pi's tools.
The words and patterns are model-written.
"""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from workbench import paths

Json = dict[str, Any]
SAMPLE = paths.ASSETS / "samples" / "pi-logs"
_LOGS, _TASKS_IN_A_LOG = 72, 3
_ASSIGNMENTS = {"yaml": "{}: {}", "toml": "{} = {}", "ini": "{} = {}", "env": "{}={}", "conf": "{}={}"}
_REQUESTS = (
    "Set {key} to {value} in {path}.",
    "In {path}, change {key} to {value}.",
    "Please make {key} {value} in {path}",
    "{path}: {key} should be {value}",
    "Can you update {key} in {path} to {value}?",
    "Use {value} for {key} in {path}.",
)


@dataclass(frozen=True)
class Vocabulary:
    folders: list[str]
    files: list[str]
    numeric_keys: list[str]
    word_keys: list[str]
    words: list[str]


def _vocabulary(*lists: str) -> Vocabulary:
    return Vocabulary(*(words.split() for words in lists))


TRAINED = _vocabulary(
    "config deploy etc services/api ops settings infra/prod tools",
    "app server database cache worker mail queue search billing proxy backup logging storage gateway build client",
    "port timeout retries workers max_size limit interval threads batch_size ttl pool_size delay width height depth "
    "max_age buffer priority replicas quota min_count backlog page_size keep_days shards warmup rate_limit cpu_cores",
    "mode theme name region log_level backend driver format owner channel engine profile strategy label user zone "
    "queue_name color stage group",
    "debug info fast safe dark light redis local remote json plain alpha beta green blue north south main staging "
    "strict silent admin guest primary legacy daily weekly memory disk orange",
)
# No folder, file name, key or word of these is in the logs.
UNSEEN = _vocabulary(
    "cluster env/test site",
    "metrics scheduler frontend reports uploads router",
    "max_jobs heartbeat capacity lifetime chunk_size attempts volume idle_time",
    "flavor policy sort_order tenant layout codec",
    "purple hourly compact west canary random silver tiny",
)


@dataclass(frozen=True)
class Task:
    request: str
    path: str
    before: str  # the file's text
    old_line: str
    new_line: str

    @property
    def after(self) -> str:
        return self.before.replace(self.old_line, self.new_line)


def tasks(vocabulary: Vocabulary, seed: int) -> Iterator[Task]:
    """Without end. The old value is only in the file, so a task can't be solved by a blind edit."""
    draw = random.Random(seed)

    def value_for(key: str) -> str:
        is_numeric = key in vocabulary.numeric_keys
        return str(draw.randrange(1, 10 ** draw.randint(1, 4))) if is_numeric else draw.choice(vocabulary.words)

    while True:
        suffix, assignment = draw.choice(list(_ASSIGNMENTS.items()))
        folder = draw.choice(["", f"{draw.choice(vocabulary.folders)}/"])
        path = f"{folder}{draw.choice(vocabulary.files)}.{suffix}"
        keys = draw.sample(vocabulary.numeric_keys + vocabulary.word_keys, draw.randint(3, 5))
        lines = {key: assignment.format(key, value_for(key)) for key in keys}
        before = "".join(f"{line}\n" for line in lines.values())
        key = draw.choice(keys)
        value = value_for(key)
        request = draw.choice(_REQUESTS).format(key=key, value=value, path=path)
        task = Task(request, path, before, lines[key], assignment.format(key, value))
        if task.after != before and before.count(task.old_line) == 1:
            yield task


def _solution(task: Task, number: int) -> Iterator[Json]:
    """The messages that pi logs when a model reads the file, edits it and says so."""

    def text(words: str) -> list[Json]:
        return [{"type": "text", "text": words}]

    def call(tool: str, arguments: Json, result: str) -> Iterator[Json]:
        called = {"type": "toolCall", "id": f"{tool}{number}", "name": tool, "arguments": arguments}
        yield {"role": "assistant", "content": [called], "stopReason": "toolUse"}
        yield {"role": "toolResult", "toolCallId": called["id"], "toolName": tool, "content": text(result)}

    edits = [{"oldText": task.old_line, "newText": task.new_line}]
    yield {"role": "user", "content": text(task.request)}
    yield from call("read", {"path": task.path}, task.before)
    yield from call("edit", {"path": task.path, "edits": edits}, f"Successfully replaced 1 block(s) in {task.path}.")
    yield {"role": "assistant", "content": text(f"Done: {task.new_line}"), "stopReason": "stop"}


def logs() -> Iterator[tuple[str, str]]:
    """The name and the text of each log. Like most real logs, they lack the system prompt and the tools."""
    source = tasks(TRAINED, seed=0)
    for index in range(_LOGS):
        name, began = f"session-{index:02}", datetime(2026, 1, 1, 9, tzinfo=UTC) + timedelta(days=index)
        stamp = began.strftime("%Y-%m-%dT%H:%M:%SZ")
        entries: list[Json] = [{"type": "session", "version": 3, "id": name, "timestamp": stamp, "cwd": "/srv/shop"}]
        messages = [message for number in range(_TASKS_IN_A_LOG) for message in _solution(next(source), number)]
        for place, message in enumerate(messages):
            parent = str(place - 1) if place else None
            entries.append(
                {"type": "message", "id": str(place), "parentId": parent, "timestamp": stamp, "message": message}
            )
        yield f"{name}.jsonl", "".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries)


if __name__ == "__main__":
    SAMPLE.mkdir(exist_ok=True)
    for file_name, content in logs():
        (SAMPLE / file_name).write_text(content, encoding="utf-8")
