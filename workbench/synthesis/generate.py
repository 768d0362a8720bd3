"""From documents, prompts or a few examples to a kept dataset that a teacher wrote."""

import dataclasses
import itertools
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import PurePath

from workbench.config.teacher import GenerateConfig
from workbench.data import sources
from workbench.data.rows import Row
from workbench.data.sources import library
from workbench.data.sources.passages import document_files
from workbench.errors import Failure, InputError
from workbench.progress import OnProgress, ignore
from workbench.review.entries import last_exchange
from workbench.runs.queue.device_lock import holding_device
from workbench.synthesis.answers import Answers
from workbench.synthesis.examples import Examples
from workbench.synthesis.questions import Questions
from workbench.synthesis.task import Task
from workbench.teacher import is_address, open_teacher
from workbench.teacher.estimate import Estimate
from workbench.units import counted

TASKS: dict[str, type[Task]] = {"questions": Questions, "answers": Answers, "examples": Examples}
_SHOWN = 3


@dataclass(frozen=True)
class Generated:
    name: str | None  # of the dataset, if it was kept
    teacher: str
    rows: int
    held_out: int
    dropped: dict[str, int]  # by the reason
    notices: list[str]
    first_rows: list[tuple[str, str]]  # prompt and reply

    def __str__(self) -> str:
        held_out = f", and {self.held_out:,} more that are held out for validation" if self.held_out else ""
        dropped = [f"Dropped {count:,}: {reason}." for reason, count in self.dropped.items()]
        return "\n".join([f"{self.teacher} wrote {counted(self.rows, 'row')}{held_out}.", *dropped, *self.notices])


def estimate(config: GenerateConfig, on_progress: OnProgress = ignore) -> Estimate:
    name = _task_name(config)
    task = TASKS[name](config)
    requests = task.first_requests()
    requests += task.later_requests() * len(requests)
    return Estimate.of(f"Writing {name}", config.teacher, requests, task.reply_tokens)


def try_a_few(config: GenerateConfig, key: str | None = None, on_progress: OnProgress = ignore) -> Generated:
    """Nothing is kept but the record of answers, which the whole job then uses."""
    return _write(config.replace(limit=_SHOWN), key, on_progress)[0]


def generate(
    config: GenerateConfig,
    name: str | None = None,
    replace: bool = False,
    key: str | None = None,
    on_progress: OnProgress = ignore,
) -> Generated:
    """Keep the teacher's rows under `name`. Called again after a kill, it asks only for the answers that it lacks."""
    name = name or library.free_name(f"{PurePath(config.data[0]).stem}-{_task_name(config)}")
    library.check_new_name(name, replace)
    outcome, parts = _write(config, key, on_progress)
    if not outcome.rows:
        raise Failure(f"{outcome}\nNo dataset was kept. Try a stronger teacher, or raise --teacher-max-tokens.")
    library.add_rows(
        name, {part: rows for part, rows in parts.items() if rows}, f"model-written by {outcome.teacher}", replace
    )
    return dataclasses.replace(outcome, name=name)


def _write(config: GenerateConfig, key: str | None, on_progress: OnProgress) -> tuple[Generated, dict[str, list[Row]]]:
    task = TASKS[_task_name(config)](config)
    device = nullcontext() if is_address(config.teacher) else holding_device()
    with device, open_teacher(config.teacher, config, config.engine, key, on_progress) as teacher:
        parts = task.write(teacher)
    train, held_out = parts["train"], len(parts.get("validation", ()))
    first_rows = [last_exchange(row.content) for row in train[:: max(1, len(train) // 10)][:10]]
    return Generated(None, teacher.name, len(train), held_out, dict(task.dropped), task.notices, first_rows), parts


def _task_name(config: GenerateConfig) -> str:
    """Documents and plain text get questions, conversations more examples, and all else is taken for prompts."""
    if config.task != "auto":
        return config.task
    if document_files(config.data[0], config):
        return "questions"
    first = [item for item in itertools.islice(sources.read_rows(config.data[0], config), 10) if isinstance(item, Row)]
    content = first[0].content if first else {}
    if "chosen" in content or "completion" in content:
        raise InputError(config.data[0], "holds rated replies", "To have its prompts answered, add --task answers.")
    if "text" in content:
        return "questions"
    return "examples" if any(message["role"] == "assistant" for message in content.get("messages", ())) else "answers"
