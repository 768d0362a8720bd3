"""Pieces of HTML for `gr.HTML`. Each escapes all that it is given, and they can be joined with `+`."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Literal

import numpy as np

from tabs.components import wording

Points = Sequence[tuple[float, float]]
Kind = Literal["hint", "good", "warning", "error"]
_MOST_POINTS = 1000


def note(text: str, kind: Kind = "hint") -> str:
    """A warning or an error is put into the page's words. The other kinds may hold a user's text, which stays."""
    if kind in ("warning", "error"):
        text = wording.reword(text)
    role = "alert" if kind == "error" else "status"
    return f'<p class="note {kind}" role="{role}">{escape(text)}</p>'


def link(text: str, address: str) -> str:
    """Good news that ends in an address, which opens in a new browser tab."""
    anchor = f'<a href="{escape(address)}" target="_blank" rel="noopener">{escape(address)}</a>'
    return f'<p class="note good" role="status">{escape(text)} {anchor}</p>'


def empty(text: str) -> str:
    """Stands where results will be, and says how to get them."""
    return f'<p class="note hint empty" role="status">{escape(text)}</p>'


def command(text: str) -> str:
    """One click selects all of it."""
    return f'<pre class="command">{escape(text)}</pre>'


def heading(text: str) -> str:
    """The title of a part of a tab."""
    return f'<h2 class="heading">{escape(text)}</h2>'


def facts(values: Mapping[str, object]) -> str:
    """A row of tiles. Values that are None are left out."""
    tiles = (
        f"<div><dt>{escape(name)}</dt><dd>{escape(str(value))}</dd></div>"
        for name, value in values.items()
        if value is not None
    )
    return f'<dl class="facts">{"".join(tiles)}</dl>'


def table(headers: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """A table that scrolls, in which None is an empty cell."""
    head = "".join(f"<th>{escape(header)}</th>" for header in headers)
    body = "".join(
        "<tr>" + "".join(f"<td>{escape('' if cell is None else str(cell))}</td>" for cell in row) + "</tr>"
        for row in rows
    )
    return f'<div class="rows" tabindex="0"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def progress(text: str, done: float = 0, total: float | None = None) -> str:
    """A bar, which pulses when the total is unknown."""
    amount = f' value="{done:g}" max="{total:g}"' if total else ""
    return f'<label class="progress-line">{escape(text)}<progress{amount}></progress></label>'


def meter(text: str, used: float, limit: float) -> str:
    """How full something is. The text carries the numbers, so the bar is only decoration."""
    share = min(used / limit, 1)
    level = "full" if share > 0.9 else ""
    bar = f'<i aria-hidden="true" class="{level}" style="--share:{share:.0%}"></i>'
    return f'<span class="meter">{bar}{escape(text)}</span>'


def log(text: str) -> str:
    """Follows the end of a growing text, and holds still while the reader has scrolled up."""
    return f'<workbench-log data-text="{escape(text)}"></workbench-log>'


def chart(title: str, curves: Mapping[str, Points], x: str = "step", key: str = "") -> str:
    """Curves, smoothed over their raw values. The reader's zoom lasts through updates until `key` changes."""
    thinned = {name: thin for name, points in curves.items() if (thin := _thinned(points))}
    content = json.dumps({"title": title, "x": x, "key": key, "curves": list(thinned.items())})
    return f'<workbench-chart data-chart="{escape(content)}"></workbench-chart>'


def grid(*pieces: str) -> str:
    """Pieces from this module side by side, as far as there is room."""
    return f'<div class="pieces">{"".join(pieces)}</div>'


def _thinned(points: Points) -> list[tuple[float, float]]:
    """The finite points; of very many, the lowest and highest of each stretch, so that spikes stay visible."""
    array = np.array(points, float).reshape(-1, 2)
    array = array[np.isfinite(array).all(axis=1)]
    if len(array) > _MOST_POINTS:
        width = math.ceil(2 * len(array) / _MOST_POINTS)
        stretches = np.pad(array[:, 1], (0, -len(array) % width), "edge").reshape(-1, width)
        starts = np.arange(0, len(array), width)
        array = array[np.unique([0, len(array) - 1, *starts + stretches.argmin(1), *starts + stretches.argmax(1)])]
    return [(float(x), float(f"{y:.5g}")) for x, y in array]
