"""Source → prompts to answer, each with its record's own columns. Each prompt is the one that training would build."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from workbench.config.source import SourceConfig
from workbench.data import readers, schemas, sources
from workbench.data.images.finding import locate
from workbench.data.records import Record
from workbench.data.render.probes import Message, Tools
from workbench.data.rows import Problem, Row
from workbench.data.schemas import columns, layouts

_STAND_IN = "?"


class Prompt(NamedTuple):
    where: str
    columns: dict[str, Any]
    messages: list[Message]  # up to the last reply, if the record has one
    tools: Tools = None
    variables: dict[str, Any] | None = None  # for the chat template
    problem: Problem | None = None  # why there are no messages


def read_prompts(source: str, options: SourceConfig, notices: list[str] | None = None) -> Iterator[Prompt]:
    """One for each record, whether or not it has an answer, and one for each line of a text file.

    What is worth knowing about how a file was read, such as a guessed encoding, is added to `notices`.
    """
    options = options.for_source(source)
    chosen = columns.Mapping.parse(options.columns).chosen
    for file in sources.training_files(source, options):
        find = functools.partial(locate, beside=file.beside, fetch=options.fetch_images)
        for record in layouts.unwrapped(sources.read_records(file, options), chosen):
            if isinstance(record, Problem):
                if record.bad:
                    yield Prompt(record.where, {}, [], problem=record)
                elif notices is not None and record.unit == "files":
                    notices.append(str(record))
            elif file.suffix in readers.TEXT_SUFFIXES and list(record.value) == ["text"]:
                for line in filter(None, map(str.strip, record.value["text"].splitlines())):
                    yield Prompt(file.name, {"prompt": line}, [{"role": "user", "content": line}])
            else:
                yield _prompt(record, dict(chosen).get("response"), options, find)


def _prompt(record: Record, answer_column: str | None, options: SourceConfig, find: Callable[[str], str]) -> Prompt:
    """A record that lacks its answer gets a stand-in, and is then read like any row of training data."""
    cells = record.value if isinstance(record.value, dict) else {"input": record.value}
    filled = {name: cell for name, cell in cells.items() if cell not in (None, "")}
    completed = [filled | {name: _STAND_IN} for name in ([answer_column] if answer_column else ["label", "response"])]
    problems = []
    for value in (record.value, *completed):
        for item in schemas.to_rows([Record(value, record.where)], options, find):
            if isinstance(item, Row) and (messages := before_last_reply(item.content)):
                variables = item.content.get(columns.TEMPLATE_KWARGS)
                return Prompt(record.where, cells, messages, item.content.get("tools"), variables)
            if isinstance(item, Problem) and item.bad:
                problems.append(item)
    unknown = Problem("no prompt", record.where, "it holds no prompt", "Name its column with --columns prompt=COLUMN.")
    return Prompt(record.where, cells, [], problem=[*problems, unknown][0])


def before_last_reply(content: dict[str, Any]) -> list[Message]:
    """The prompt of a canonical row. A plain text has none."""
    messages = content.get("prompt") or content.get("messages") or []
    return messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages
