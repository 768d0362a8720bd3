"""How quick the review table is with 100,000 rows: `python -m benchmarks.review`."""

import functools
import os
import random
import tempfile
import time
from collections.abc import Callable

from workbench.config.review import RowFilter
from workbench.config.source import SourceConfig
from workbench.data.rows import Row
from workbench.data.sources import library
from workbench.paths import ASSETS
from workbench.review.entries import with_texts
from workbench.review.table import Review, open_review

ROWS = 100_000
FILTERS = {
    "all rows": RowFilter(),
    "search": RowFilter(search="number 4242"),
    "label": RowFilter(label="class 7"),
    "finding": RowFilter(finding="duplicate"),
    "longest first": RowFilter(sort="length"),
}


def rows() -> list[Row]:
    """Each has 80 words, and one of 20 labels."""
    words, chooser = (ASSETS / "general_text.txt").read_text(encoding="utf-8").split(), random.Random(0)
    prompts = (f"{' '.join(chooser.choices(words, k=80))}, number {number}" for number in range(ROWS))
    return [
        Row({"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": f"class {n % 20}"}]}, "")
        for n, text in enumerate(prompts)
    ]


def show_page(wanted: RowFilter) -> None:
    """All that the page does for one table."""
    with Review("large") as review:
        list(map(review.entry, review.numbers(wanted)[:20]))
        review.pending()


def edit() -> None:
    with Review("large") as review:
        review.edit(5, with_texts(review.row(5), None, "class 0"))


def save() -> None:
    with Review("large") as review:
        review.save()


def timed(name: str, work: Callable[[], None]) -> None:
    start = time.perf_counter()
    work()
    print(f"{name}: {time.perf_counter() - start:.2f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        os.environ["WORKBENCH_HOME"] = home
        library.add_rows("large", {"train": rows()}, "benchmark")
        for name in ("first opening", "opening again"):
            timed(name, functools.partial(open_review, "large", SourceConfig()))
        for name, wanted in FILTERS.items():
            timed(name, functools.partial(show_page, wanted))
        timed("an edit", edit)
        timed("saving a version", save)


if __name__ == "__main__":
    main()
