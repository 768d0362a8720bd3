"""Reports on data, as text for a terminal."""

import itertools
import os
import sys
from collections.abc import Sequence
from typing import Any

from workbench.data.inspection.report import Report
from workbench.terminal import printable

_PLACES_SHOWN = 3


def columns(rows: Sequence[tuple[str, str]]) -> str:
    width = max(len(name) for name, _ in rows)
    return printable("\n".join(f"{name:<{width}}  {value}" for name, value in rows))


def report(found: Report) -> str:
    lengths, packing, duplicates, secrets = (found[key] for key in ("lengths", "packing", "duplicates", "secrets"))
    left_out = f" ({found['rows_left_out']:,} left out)" if found["rows_left_out"] else ""
    lines = [
        ("Rows", f"{found['rows']:,}{left_out}"),
        ("Examples", f"{found['train_examples']:,} to train on, {found['validation_examples']:,} to validate on"),
        ("Tokens", f"{found['tokens']:,}, of which {found['trained_tokens']:,} are trained"),
    ]
    if found["images"]:
        lines.append(("Images", "{images:,}, which take {image_tokens:,} of those tokens".format(**found)))
    if len(found["sets"]) > 1:
        lines += [("Set", "{name}: {examples:,} examples an epoch".format(**counts)) for counts in found["sets"]]
    if lengths:
        spread = "{min:,} to {max:,} tokens; median {median:,}, 95% within {p95:,}".format(**lengths)
        lines.append(("Lengths", f"{spread}; limit {found['max_length']:,}"))
    if packing:
        lines.append(
            ("Packing", "steps of {batch_size} compute {saving:.0%} fewer tokens than they hold".format(**packing))
        )
    hint = "; --dedupe leaves them out" if duplicates["rows"] and not found["rows_left_out"] else ""
    lines.append(("Duplicates", f"{duplicates['exact']:,} exact, {duplicates['near']:,} near{hint}"))
    kinds = ", ".join(f"{kind}: {count:,}" for kind, count in secrets["counts"].items())
    searched = f" (in {secrets['scanned_rows']:,} rows searched)" if secrets["scanned_rows"] < found["rows"] else ""
    lines.append(("Secrets", f"{kinds}{searched}; --redact replaces them" if kinds else f"none found{searched}"))
    lines += [("Note", notice) for notice in found["notices"]]
    return "\n".join([columns(lines), *map(printable, _problems(found))])


def _problems(found: Report) -> list[str]:
    lines = []
    for kind, count in found["problem_counts"].items():
        of_kind = [problem for problem in found["problems"] if problem["kind"] == kind]
        lines.append(
            f"\n{kind[0].upper()}{kind[1:]} ({count:,}{', skipped' if of_kind[0]['bad'] else ''}). {of_kind[0]['fix']}"
        )
        for problem in of_kind[:_PLACES_SHOWN]:
            row = "" if problem["row"] is None else f" (--row {problem['row']})"
            lines.append(f"  {problem['where']}{row}: {problem['what']}")
    if max(found["problem_counts"].values(), default=0) > _PLACES_SHOWN:
        lines.append(f"\nEvery problem is listed in {found['problems_file']}")
    return lines


def row(shown: dict[str, Any]) -> str:
    """Trained tokens are green, in two shades that tell neighbours apart; without colour, they are in brackets."""
    colour = (sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR"))) and not os.environ.get("NO_COLOR")
    lines = [printable(f"Row {shown['row']}, {shown['where']}. Trained tokens are {'green' if colour else 'in ⟦ ⟧'}.")]
    for number, image in enumerate(shown["images"], 1):
        sizes = "{} × {}, read as {} × {}".format(*image["size"], *image["resized"])
        lines.append(f"Image {number}: {sizes}, {image['tokens']:,} tokens")
    for number, sequence in enumerate(shown["sequences"], 1):
        counts = f"{len(sequence['tokens']):,} tokens, {sum(sequence['trained']):,} trained"
        lines.append(f"\n── Sequence {number} of {len(shown['sequences'])}: {counts}")
        tokens = zip(sequence["trained"], map(printable, _folded(sequence)), strict=True)
        runs = (
            (trained, [text for _, text in run]) for trained, run in itertools.groupby(tokens, lambda token: token[0])
        )
        lines.append("".join(_marked(texts, colour) if trained else "".join(texts) for trained, texts in runs))
    return "\n".join(lines)


def _folded(sequence: dict[str, Any]) -> list[str]:
    """Each token's text, with one mark for all the tokens of an image."""
    texts = list(sequence["texts"])
    for image in sequence["images"]:
        count = image["end"] - image["start"]
        texts[image["start"] : image["end"]] = [f"[{count:,} tokens of an image]", *[""] * (count - 1)]
    return texts


def _marked(texts: list[str], colour: bool) -> str:
    if not colour:
        return f"⟦{''.join(texts)}⟧"
    shaded = (f"\x1b[30;{102 if place % 2 else 42}m{text}\x1b[0m" for place, text in enumerate(texts))
    return "".join(text.replace("\n", "↵\x1b[0m\n") for text in shaded)
