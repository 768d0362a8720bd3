"""What there is to know about a set of data, as plain values for the command line and the page."""

from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np

from workbench import storage
from workbench.config.data import DataConfig
from workbench.data.cache import PROBLEMS_KEPT, VERSION, Cache, Examples
from workbench.data.inspection.counts import counts
from workbench.data.packing import Pack, make_pack
from workbench.data.prepare import Prepared, assemble
from workbench.data.quality import secrets
from workbench.errors import InputError
from workbench.models.support import why_nothing_is_shared
from workbench.progress import OnProgress, Progress, ignore

Report = dict[str, Any]

_BARS = 40
_STEPS_SAMPLED = 20
_MOST_SCANNED = 10_000_000  # bytes that are searched for secrets; redaction covers every row


def inspect(config: DataConfig, batch_size: int = 8, on_progress: OnProgress = ignore) -> Report:
    """What `data inspect --json` prints."""
    prepared = assemble(config, on_progress)
    cache, examples = prepared.cache, prepared.cache.examples
    summary = cache.summary
    unshared = why_nothing_is_shared(config.model, int(examples["tokens"].max(initial=0)))
    bad_kinds = {problem["kind"] for problem in summary["problems"] if problem["bad"]}
    return {
        "kind": prepared.kind,
        "rows": len(cache.rows),
        "rows_left_out": len(cache.rows) - len(np.unique(examples["row"])),
        "bad_rows": sum(summary["problem_counts"][kind] for kind in bad_kinds),
        "examples": len(examples),
        "train_examples": len(prepared.train),
        "validation_examples": len(prepared.validation),
        "tokens": int(examples["tokens"].sum()),
        "trained_tokens": int(examples["trained"].sum()),
        "images": summary["images"],
        "image_tokens": summary["image_tokens"],
        "max_length": prepared.limit,
        "lengths": _lengths(examples),
        "sets": _sets(config, prepared),
        "packing": _packing(prepared.train, batch_size, config.seed, share=not unshared),
        "duplicates": _duplicates(cache),
        "secrets": _secrets(cache, on_progress),
        **counts(config, prepared),
        "notices": [
            *prepared.notices,
            *(["The counts of rows, replies and tokens are from before the budget."] if config.token_budget else []),
            *_labelled_notice(prepared),
            *([f"Shared prefixes save nothing: {unshared}."] if unshared else []),
        ],
        "problem_counts": summary["problem_counts"],
        "problems": summary["problems"],
        "problems_file": str(cache.folder / "problems.jsonl"),
    }


def _labelled_notice(prepared: Prepared) -> list[str]:
    if prepared.kind != "unpaired":
        return []
    return ["These counts are for --objective kto. With --objective sft, only the replies labelled true are trained."]


def _lengths(examples: np.ndarray) -> Report | None:
    """Of each example's longest sequence. Each bar of the histogram names one of its rows."""
    if not len(examples):
        return None
    lengths = examples["longest"]
    width = int(lengths.max()) // _BARS + 1
    bars, firsts, heights = np.unique((lengths - 1) // width, return_index=True, return_counts=True)
    histogram = [
        {"from": int(bar) * width + 1, "to": (int(bar) + 1) * width, "examples": int(count), "row": int(row)}
        for bar, count, row in zip(bars, heights, examples["row"][firsts], strict=True)
    ]
    percentiles = np.percentile(lengths, [0, 50, 95, 100], method="nearest").tolist()
    return dict(zip(("min", "median", "p95", "max"), map(int, percentiles), strict=True)) | {"histogram": histogram}


def _sets(config: DataConfig, prepared: Prepared) -> list[Report]:
    source = prepared.cache.rows["source"][prepared.train.column("row")]
    trained = prepared.train.column("trained")
    return [
        {"name": name, "examples": int((source == index).sum()), "trained_tokens": int(trained[source == index].sum())}
        for index, name in enumerate(config.data)
    ]


def _packing(examples: Examples, batch_size: int, seed: int, share: bool) -> Report | None:
    """Tokens held, computed and padded over some random steps, and the first of those steps segment by segment."""
    if not examples.column("trained").any():
        return None
    chosen = np.random.default_rng(seed).choice(len(examples), min(len(examples), _STEPS_SAMPLED * batch_size), False)
    totals: Counter[str] = Counter()
    segments: list[Report] = []
    for start in range(0, len(chosen), batch_size):
        pack = make_pack([examples[int(index)] for index in chosen[start : start + batch_size]], share)
        lengths = [len(sequence) for sequence in pack.sequences]
        padded = max(lengths) * len(lengths)
        totals.update(steps=1, tokens=sum(lengths), computed_tokens=len(pack.tokens), padded_tokens=padded)
        segments = segments or _segments(pack)
    return {
        "batch_size": batch_size,
        **totals,
        "saving": 1 - totals["computed_tokens"] / totals["tokens"] if share else 0.0,
        "step": segments,
    }


def _segments(pack: Pack) -> list[Report]:
    predicts = np.zeros(len(pack.tokens), bool)
    predicts[pack.target_nodes] = True
    segments = []
    for start, end, parent in zip(pack.bounds[:-1], pack.bounds[1:], pack.parents, strict=True):
        trained = np.flatnonzero(np.diff(predicts[start:end], prepend=False, append=False)).reshape(-1, 2).tolist()
        place = {"position": int(pack.positions[start]), "length": int(end - start), "parent": int(parent)}
        segments.append(place | {"trained": trained})
    return segments


def _duplicates(cache: Cache) -> Report:
    repeats = np.flatnonzero(cache.rows["original"] >= 0)
    exact = cache.rows["exact"][repeats].astype(bool)
    rows = [
        {"row": row, "where": cache.row(row).where, "of": int(cache.rows["original"][row]), "exact": is_exact}
        for is_exact in (True, False)
        for row in repeats[exact == is_exact][:PROBLEMS_KEPT].tolist()
    ]
    return {"exact": int(exact.sum()), "near": int((~exact).sum()), "rows": rows}


def _secrets(cache: Cache, on_progress: OnProgress) -> Report:
    """Kinds and places, never the secrets themselves. Of a large set, evenly spaced rows are searched."""
    kept = cache.folder / "secrets.json"
    with suppress(InputError):  # not there yet, or damaged
        return storage.read_versioned(kept, VERSION)
    scanned = range(0, len(cache.rows), int(cache.rows["offset"].max(initial=0)) // _MOST_SCANNED + 1)
    scanner, kinds = secrets.Scanner(), Counter[str]()
    rows: list[Report] = []
    for number, index in enumerate(scanned):
        if number % 100 == 0:
            on_progress(Progress("Looking for secrets", number, len(scanned)))
        row = cache.row(index)
        found = scanner.redact(row.content)[1]
        kinds += found
        if found and len(rows) < PROBLEMS_KEPT:
            rows.append({"row": index, "where": row.where, "kinds": dict(found)})
    report = {"scanned_rows": len(scanned), "counts": dict(kinds), "rows": rows}
    storage.write_versioned(kept, report, VERSION)
    return report
