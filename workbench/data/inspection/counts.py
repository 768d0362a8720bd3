"""What the data holds before and after cleaning, what is held out, and how its labels and tools are spread."""

from typing import Any

import numpy as np

from workbench.config.data import DataConfig
from workbench.data.cache import PROBLEMS_KEPT
from workbench.data.prepare import Prepared, empty_sources
from workbench.data.quality import cleaning


def counts(config: DataConfig, prepared: Prepared) -> dict[str, Any]:
    """Keys for the report. A row's number is the one that `data show --row` takes."""
    cache, problem_counts = prepared.cache, prepared.cache.summary["problem_counts"]
    rows, examples_of_row = np.unique(cache.examples["row"], return_counts=True)
    cut = examples_of_row > 1
    refusals = empty_sources(config, cache) if len(config.data) > 1 else []
    return {
        "rows_kept": len(rows),
        "rows_cut": int(cut.sum()),
        "windows": int(examples_of_row[cut].sum()),
        "duplicates_removed": problem_counts.get(cleaning.DUPLICATE, 0),
        "secrets_redacted": problem_counts.get(cleaning.REDACTED, 0),
        "held_out": _held_out(config, prepared),
        "balance": cache.summary["balance"],
        "empty_sources": [{"source": error.where, "message": str(error)} for error in refusals],
    }


def _held_out(config: DataConfig, prepared: Prepared) -> dict[str, Any]:
    cache, rows = prepared.cache, np.unique(prepared.validation.column("row"))
    if not len(rows):
        origin = "nothing"
    elif (cache.rows["source"][rows] < len(config.data)).all():
        origin = "a seeded share of the data"
    else:
        origin = config.val_data or "the data's validation part"
    places = [{"row": row, "where": cache.row(row).where} for row in rows[:PROBLEMS_KEPT].tolist()]
    return {"from": origin, "row_count": len(rows), "rows": places}
