"""Canonical rows, and what can be wrong with one."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Row:
    """One canonical row: `messages` (with `tools`), `text`, a preference pair, a `prompt` with a `completion` and its
    `label`, or a `prompt` with other columns.

    An assistant message with `"weight": 0` is context, and is not trained.
    """

    content: dict[str, Any]
    where: str  # such as "chats.jsonl, line 12"
    group: str | None = None  # rows of one group, such as one agent log, stay on one side of the validation split
    weight: float = 1.0  # how often an epoch holds it, where a mix was kept as one dataset
    metadata: dict[str, Any] | None = None  # of a row that a teacher wrote: which one, and from what

    @property
    def marked_content(self) -> dict[str, Any]:
        """The content as it is written to a file, where a model-written row stays marked as such."""
        return self.content | {"metadata": self.metadata} if self.metadata else self.content


@dataclass(frozen=True)
class Problem:
    """Why a row can't be used, or something that is worth knowing about the data."""

    kind: str  # a few words, the same for all problems of a kind
    where: str
    what: str
    fix: str
    bad: bool = True  # the row can't be used; otherwise it is only worth knowing
    count: int = 1  # how many of `unit` it stands for
    unit: str = "rows"  # the same for all problems of a kind

    def __str__(self) -> str:
        return f"{self.where}: {self.what}. {self.fix}"
