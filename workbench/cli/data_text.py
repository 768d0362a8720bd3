"""Reports on data, as text for a terminal."""

import itertools
import os
import sys
from collections.abc import Sequence
from typing import Any

from workbench.data.inspection.report import Report
from workbench.terminal import printable
from workbench.units import counted

_PLACES_SHOWN = 3
_SHARES_SHOWN = 12


def columns(rows: Sequence[tuple[str, str]]) -> str:
    width = max(len(name) for name, _ in rows)
    return printable("\n".join(f"{name:<{width}}  {value}" for name, value in rows))


def report(found: Report) -> str:
    """What `data inspect` prints."""
    lengths, packing, duplicates, secrets = (found[key] for key in ("lengths", "packing", "duplicates", "secrets"))
    rows = f"{found['rows']:,}"
    if found["rows_left_out"] or found["bad_rows"]:
        skipped = f", after {found['bad_rows']:,} bad ones" if found["bad_rows"] else ""
        rows += f" read{skipped}; {found['rows_left_out']:,} left out, {found['rows_kept']:,} kept"
    lines = [("Rows", rows)]
    if found["windows"]:
        lines.append(("Windows", "{windows:,}, cut from {rows_cut:,} of those rows".format(**found)))
    lines += [
        ("Examples", f"{found['train_examples']:,} to train on, {found['validation_examples']:,} to validate on"),
        ("Held out", _held_out(found["held_out"])),
        *_balance(found["balance"]),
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
    repeats, removed = duplicates["exact"] + duplicates["near"], found["duplicates_removed"]
    fate = f"; {removed:,} left out, {repeats - removed:,} remain" if removed else "; --dedupe leaves them out"
    lines.append(("Duplicates", f"{duplicates['exact']:,} exact, {duplicates['near']:,} near{fate if repeats else ''}"))
    kinds = ", ".join(f"{kind}: {count:,}" for kind, count in secrets["counts"].items())
    searched = f" (in {secrets['scanned_rows']:,} rows searched)" if secrets["scanned_rows"] < found["rows"] else ""
    redacted = f"{found['secrets_redacted']:,} redacted; after that, " if found["secrets_redacted"] else ""
    left = f"{kinds}{searched}; --redact replaces them" if kinds else f"none found{searched}; a scan can miss some"
    lines.append(("Secrets", redacted + left))
    lines += [("Note", notice) for notice in found["notices"]]
    lines += [("Blocks the run", empty["message"]) for empty in found["empty_sources"]]
    return "\n".join([columns(lines), *map(printable, _problems(found))])


def _held_out(held_out: Report) -> str:
    if not held_out["rows"]:
        return "nothing"
    places = [f"{held['where']} (--row {held['row']})" for held in held_out["rows"][:_PLACES_SHOWN]]
    more = "; …" if held_out["row_count"] > len(places) else ""
    return f"{counted(held_out['row_count'], 'rows')} from {held_out['from']}: {'; '.join(places)}{more}"


def _balance(balance: Report) -> list[tuple[str, str]]:
    lines, replies = [], balance["replies"]
    if any(replies.values()):
        trained = replies["with_call"] + replies["without_call"]
        text = "{:,} in the kept rows, {with_call:,} with a call and {without_call:,} without; {untrained:,} as context"
        lines.append(("Replies", text.format(trained, **replies)))
    for title, counts in (("Labels", balance["labels"]), ("Calls", balance["tools"])):
        shares = [f"{name}: {count:,}" for name, count in counts.items()]
        if len(shares) > _SHARES_SHOWN:
            shares[_SHARES_SHOWN - 2 : -2] = [f"… {len(shares) - _SHARES_SHOWN:,} more …"]
        if shares:
            lines.append((title, ", ".join(shares)))
    return lines


def _problems(found: Report) -> list[str]:
    lines, unlisted = [], False
    for kind, count in found["problem_counts"].items():
        of_kind = [problem for problem in found["problems"] if problem["kind"] == kind]
        first = of_kind[0]
        fate = ", skipped" if first["bad"] else ""
        lines.append(f"\n{kind[0].upper()}{kind[1:]} ({counted(count, first['unit'])}{fate}). {first['fix']}")
        for problem in of_kind[:_PLACES_SHOWN]:
            row = "" if problem["row"] is None else f" (--row {problem['row']})"
            lines.append(f"  {problem['where']}{row}: {problem['what']}")
        unlisted = unlisted or len(of_kind) > _PLACES_SHOWN
    if unlisted:
        lines.append(f"\nAll of them are listed in {found['problems_file']}")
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
