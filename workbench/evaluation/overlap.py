"""Which evaluation rows a run has been trained on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.data.cache import Examples
from workbench.data.images.parts import is_labelled_reply
from workbench.data.quality.duplicates import Finder
from workbench.evaluation.cases import Case
from workbench.progress import OnProgress, Progress
from workbench.replies.answers import as_message


def seen_rows(cases: Sequence[Case], trained: Examples, on_progress: OnProgress) -> set[int]:
    """The numbers of the cases' rows that repeat a trained row, exactly or nearly."""
    finder, numbers = Finder(), np.unique(trained.column("row"))
    for done, number in enumerate(numbers):
        if done % 500 == 0:
            on_progress(Progress("Looking for the rows in the training data", done, len(numbers)))
        finder.add(_as_conversation(trained.cache.row(number).content))
    rows = {case.number: case.row.content for case in cases}
    seen = [True] * len(numbers)  # for each row that was added
    for content in rows.values():
        found = finder.add(_as_conversation(content))
        seen.append(found is not None and seen[found.of])
    return {number for number, repeats in zip(rows, seen[len(numbers) :], strict=True) if repeats}


def _as_conversation(content: dict[str, Any]) -> dict[str, Any]:
    """The same row reads differently for each objective."""
    if "prompt" not in content:
        return content
    if is_labelled_reply(content):
        return {"messages": content["prompt"] + content["completion"]}
    return {"messages": content["prompt"] + (content.get("chosen") or [as_message(content.get("answer", ""))])}
