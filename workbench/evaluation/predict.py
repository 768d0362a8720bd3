"""A model's reply to each row of a file, written beside the row's own columns."""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.config.evaluation import PredictConfig
from workbench.data.sources.prompts import Prompt, read_prompts
from workbench.errors import InputError
from workbench.evaluation.table_files import SUFFIXES, writing_rows
from workbench.inference.conversation import with_system
from workbench.inference.opening import opening_of
from workbench.inference.source import find_source
from workbench.inference.transcript import spoken
from workbench.progress import OnProgress, Progress, ignore
from workbench.runs.queue.device_lock import holding_device
from workbench.teacher import Teacher
from workbench.teacher.local import LocalTeacher
from workbench.teacher.record import AnswerRecord
from workbench.teacher.request import Answer, TeacherRequest

PREDICTION, NOTE = "prediction", "prediction_note"
_CHUNK = 256  # rows, among which those of like length are batched together
_SHOWN = 10


@dataclass(frozen=True)
class Predicted:
    path: Path
    rows: int
    notes: dict[str, int]  # how many rows have each note
    first_rows: list[dict[str, Any]]
    notices: list[str]  # about how the files were read


def predict(source: str, config: PredictConfig, out: str | Path, on_progress: OnProgress = ignore) -> Predicted:
    """Each row is a conversation of its own. After a kill, the same call computes only the replies that it lacks."""
    path, found = Path(out).expanduser(), find_source(source)
    if found.run and not config.columns:
        config = _with_trained_columns(config, found.run.config.columns)
    notices: list[str] = []
    columns, total = _survey(config, notices)
    _check_destination(path, config)
    backend = LocalTeacher(source, config, config, config.batch_size, on_progress)
    record = AnswerRecord([backend.identity, str(path.absolute())])
    system, done, notes = _system_prompt(source, config), 0, Counter[str]()
    first_rows: list[dict[str, Any]] = []

    def report(progress: Progress) -> None:
        on_progress(Progress(progress.task, done + progress.done, total))

    with (
        holding_device(),
        Teacher(backend, record, report) as model,
        writing_rows(path, [*columns, PREDICTION, NOTE]) as add_row,
    ):
        prompts = enumerate(read_prompts(config.data, config))
        while chunk := dict(itertools.islice(prompts, _CHUNK)):
            for row in _answered(model, chunk, system, config):
                add_row(row)
                notes.update([row[NOTE]] if NOTE in row else [])
                first_rows += [row] if len(first_rows) < _SHOWN else []
            done += len(chunk)
    record.delete()
    return Predicted(path, total, dict(notes), first_rows, notices)


def _answered(model: Teacher, chunk: dict[int, Prompt], system: str, config: PredictConfig) -> Iterator[dict[str, Any]]:
    requests = {}
    for number, prompt in chunk.items():
        if not prompt.problem:
            has_system = prompt.messages[0]["role"] == "system"
            messages = prompt.messages if has_system else with_system(system, prompt.messages)
            requests[number] = TeacherRequest(
                messages, prompt.tools, temperature=config.temperature, seed=number, variables=prompt.variables
            )
    answers = dict(zip(requests, model.ask(list(requests.values()), "Predicting"), strict=True))
    for number, prompt in chunk.items():
        answer = Answer(None, f"skipped: {prompt.problem.kind}") if prompt.problem else answers[number]
        row = {_kept_name(name): cell for name, cell in prompt.columns.items()}
        row[PREDICTION] = spoken(answer.message) if answer.message else None
        yield row | {NOTE: answer.fault} if answer.fault else row


def _survey(config: PredictConfig, notices: list[str]) -> tuple[list[str], int]:
    """The columns of all rows, and their count. A bad row shows here, before the model is loaded."""
    if not config.data:
        raise InputError("--data", "no data was given", "Give the file whose rows are to be answered.")
    columns: dict[str, None] = {}
    total = 0
    for prompt in read_prompts(config.data, config, notices):
        if prompt.problem and not config.skip_bad_rows:
            raise InputError(prompt.where, prompt.problem.what, f"{prompt.problem.fix} Or add --skip-bad-rows.")
        columns |= dict.fromkeys(map(_kept_name, prompt.columns))
        total += 1
    if not total:
        raise InputError(config.data, "is empty: it holds no rows", "Give a source with at least one row.")
    return list(columns), total


def _kept_name(column: str) -> str:
    """The predictions of another model stay, under another name."""
    return f"earlier_{column}" if column.replace("earlier_", "") in (PREDICTION, NOTE) else column


def _check_destination(path: Path, config: PredictConfig) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError("--out", f"{path.name!r} names no format", f"End it in {' or '.join(SUFFIXES)}.")
    if not path.is_file() or not path.stat().st_size:
        return
    with path.open("rb") as file:
        holds_predictions = PREDICTION.encode() in file.readline()
    given = Path(config.data).expanduser()
    if not holds_predictions or (given.exists() and given.samefile(path)):
        raise InputError(path, "exists, and would be lost", "Choose another name.")


def _with_trained_columns(config: PredictConfig, trained: tuple[str, ...]) -> PredictConfig:
    """A file that has the columns of the training data is read as that was."""
    mapped = config.replace(columns=trained)
    with suppress(InputError, StopIteration):
        if trained and not next(read_prompts(config.data, mapped)).problem:
            return mapped
    return config


def _system_prompt(source: str, config: PredictConfig) -> str:
    if config.system is not None:
        return config.system
    try:
        return opening_of(source).system
    except InputError:  # it is not a run, or its data is gone or has no conversations
        return ""
