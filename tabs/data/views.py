"""The Data tab's pieces of HTML. Anything with `data-row` opens that row when it is clicked."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import PurePath
from typing import Any

from tabs.components import views
from workbench.data.inspection.report import Report
from workbench.data.sources import LogInfo
from workbench.units import counted

_MOST_TOKENS = 12_000  # on one page of a row's sequences
_AROUND_FOLD = 50
_LEGEND = ("shared", "context", "trained")


def summary(report: Report) -> str:
    """The counts of rows and tokens, and the report's notices."""
    tokens, packing = report["tokens"], report["packing"]
    tiles = {
        "Rows": f"{report['rows']:,}",
        "Rows after cleaning": f"{report['rows_kept']:,}" if report["rows_left_out"] else None,
        "Windows": f"{report['windows']:,}" if report["windows"] else None,
        "Examples to train on": f"{report['train_examples']:,}",
        "Examples to validate on": f"{report['validation_examples']:,}",
        "Tokens": f"{tokens:,}",
        "Trained tokens": f"{report['trained_tokens']:,}",
        "Images": f"{report['images']:,}" if report["images"] else None,
        "Image tokens": f"{report['image_tokens']:,}" if report["images"] else None,
        "Sharing saves": f"{packing['saving']:.0%}" if packing else None,
    }
    pieces = [views.facts(tiles), *(views.note(notice, "warning") for notice in report["notices"])]
    if len(report["sets"]) > 1:
        rows = (
            [dataset["name"], f"{dataset['examples']:,}", f"{dataset['trained_tokens']:,}"]
            for dataset in report["sets"]
        )
        pieces.append(views.table(["Set", "Examples in an epoch", "Trained tokens"], rows))
    for empty in report["empty_sources"]:
        pieces.append(views.note(f"{empty['source']} gives no usable row. Map its columns, or leave it out.", "error"))
    if not report["train_examples"]:
        pieces.append(views.note("No row has a token to train. The findings below say why.", "error"))
    return "".join(pieces)


def pages(shown: dict[str, Any]) -> list[range]:
    """A long log is more than a browser can lay out at once, so its sequences are shown a few at a time."""
    starts, size = [0], 0
    for number, sequence in enumerate(shown["sequences"]):
        if size and size + len(sequence["tokens"]) > _MOST_TOKENS:
            starts.append(number)
            size = 0
        size += len(sequence["tokens"])
    return [range(*ends) for ends in itertools.pairwise([*starts, len(shown["sequences"])])]


def row(shown: dict[str, Any], page: int) -> str:
    """A row as the model gets it, with its trained tokens marked."""
    legend = '<span class="tokens"><b>trained</b> <i>context</i></span>'
    pieces = [f'<p class="caption"><span>{escape(shown["where"])}</span>{legend}</p>']
    for problem in shown["problems"]:
        pieces.append(views.note(_sentence(problem), "error" if problem["bad"] else "warning"))
        pieces.append(problem.get("buttons", ""))
    pieces.append(_images(shown))
    sequences, all_pages = shown["sequences"], pages(shown)
    if len(all_pages) > 1:
        links = (
            f'<button data-row="{shown["row"]}" data-page="{number}" aria-pressed="{str(number == page).lower()}">'
            f"{numbers[0] + 1}{f'–{numbers[-1] + 1}' if len(numbers) > 1 else ''}</button>"
            for number, numbers in enumerate(all_pages)
        )
        pieces.append(f'<p class="pages">Sequences {"".join(links)}</p>')
    for number in all_pages[min(page, len(all_pages) - 1)]:
        sequence = sequences[number]
        counts = f"{len(sequence['tokens']):,} tokens, {sum(sequence['trained']):,} trained"
        pieces.append(f'<p class="caption">{_title(shown, number)} · {counts}</p>')
        pieces.append(f'<div class="tokens sheet" tabindex="0">{"".join(_tokens(sequence))}</div>')
    text = json.dumps(shown["content"], indent=2, ensure_ascii=False)
    text = text if len(text) < 50_000 else text[:50_000] + "\n…"
    pieces.append(
        f'<details><summary>As it was read</summary><pre class="sheet" tabindex="0">{escape(text)}</pre></details>'
    )
    return "".join(pieces)


def _images(shown: dict[str, Any]) -> str:
    cards = []
    for number, image in enumerate(shown["images"], 1):
        sizes = "{} × {}, read as {} × {}".format(*image["size"], *image["resized"])
        cards.append(
            f'<figure><img src="{image["thumbnail"]}" alt="Image {number} of the row">'
            f'<figcaption>{image["tokens"]:,} tokens</figcaption><p class="caption">{sizes}</p></figure>'
        )
    more = f'<p class="caption">and {shown["more_images"]:,} more</p>' if shown["more_images"] else ""
    return f'<div class="images">{"".join(cards)}{more}</div>' if cards else ""


def _title(shown: dict[str, Any], number: int) -> str:
    examples = [sequence["example"] for sequence in shown["sequences"]]
    if "chosen" in shown["content"] and len(examples) == 2:
        return ("Chosen", "Rejected")[number]
    example = examples[number]
    names = []
    if examples[-1]:
        names.append(
            f"{'Window' if 'messages' in shown['content'] else 'Document'} {example + 1} of {examples[-1] + 1}"
        )
    if examples.count(example) > 1:
        names.append(f"Branch {number - examples.index(example) + 1} of {examples.count(example)}")
    return ", ".join(names) or "As the model gets it"


def _tokens(sequence: dict[str, Any]) -> Iterator[str]:
    """Each token, with its id as its title. The middle of a long context is folded, to keep the replies in sight."""
    tokens = list(zip(sequence["trained"], sequence["tokens"], sequence["texts"], strict=True))
    for image in reversed(sequence["images"]):
        start, end = image["start"], image["end"]
        tokens[start:end] = [(0, tokens[start][1], f"[{end - start:,} tokens of an image]")]
    for trained, run in itertools.groupby(tokens, lambda token: token[0]):
        tag = "b" if trained else "i"
        marked = [f'<{tag} title="{token}">{escape(text)}</{tag}>'.replace("\n", "↵\n") for _, token, text in run]
        if not trained and len(marked) > 4 * _AROUND_FOLD:
            middle = marked[_AROUND_FOLD:-_AROUND_FOLD]
            fold = f"<details><summary>{len(middle):,} more tokens of context</summary>{''.join(middle)}</details>"
            marked[_AROUND_FOLD:-_AROUND_FOLD] = [fold]
        yield from marked


def charts(report: Report) -> str:
    """The histogram of lengths, and a diagram of one packed step."""
    if not report["lengths"]:
        return ""
    return views.grid(_histogram(report), *([_step(report["packing"])] if report["packing"] else [])) + _balance(report)


def _balance(report: Report) -> str:
    """Folded lists of the labels, the tools, and the rows that are held out."""
    balance, held_out = report["balance"], report["held_out"]
    pieces = []
    if balance["labels"]:
        pieces.append(_shares("Labels", ["Label", "Rows"], balance["labels"], ""))
    if balance["tools"]:
        counts = balance["replies"]
        replies = f"Replies with a call: {counts['with_call']:,}. Without: {counts['without_call']:,}."
        pieces.append(_shares("Tools that are called", ["Tool", "Calls"], balance["tools"], replies))
    entries = ((held["row"], held["where"], "") for held in held_out["rows"])
    origin = f"They come from {held_out['from']}."
    pieces.append(_finding("Held out for validation", held_out["row_count"], "plain", origin, entries))
    return "".join(pieces)


def _shares(title: str, header: list[str], counts: dict[str, int], text: str) -> str:
    total = sum(counts.values())
    rows = ([name, f"{count:,}", f"{count / total:.0%}"] for name, count in counts.items())
    head = f'<summary>{title} <span class="count">{len(counts):,}</span></summary>'
    return f'<details class="finding plain">{head}<p>{text}</p>{views.table([*header, "%"], rows)}</details>'


def _histogram(report: Report) -> str:
    lengths, limit = report["lengths"], report["max_length"]
    bars = lengths["histogram"]
    # A limit far to the right would squeeze every bar into the corner, so the axis breaks before it.
    far = limit > 2 * lengths["max"]
    scale = 88 / bars[-1]["to"] if far else 100 / max(limit, bars[-1]["to"])
    tallest = max(bar["examples"] for bar in bars)
    buttons = "".join(
        f'<button class="bar" data-row="{bar["row"]}" '
        f'title="{bar["examples"]:,} of {bar["from"]:,} to {bar["to"]:,} tokens" '
        f'style="left:{(bar["from"] - 1) * scale:.2f}%;width:{(bar["to"] - bar["from"] + 1) * scale:.2f}%;'
        f'height:{max(90 * bar["examples"] / tallest, 3):.1f}%"></button>'
        for bar in bars
    )
    mark = f'<span class="limit" style="right:{0 if far else 100 - limit * scale:.2f}%">limit {limit:,}</span>'
    end = f"{bars[-1]['to']:,} ⋯ {limit:,} tokens" if far else f"{limit:,} tokens"
    axis = f'<p class="caption"><span>0</span><span>{end}</span></p>'
    text = "Median {median:,}, 95% within {p95:,}, longest {max:,}. Click a bar to see one of its rows.".format(
        **lengths
    )
    return _figure("Lengths", f'<div class="plot">{buttons}{mark}</div>{axis}', text)


def _step(packing: Report) -> str:
    """Each sequence is a lane, with its tokens from left to right. A segment that lanes share is drawn once."""
    segments = packing["step"]
    parents = {segment["parent"] for segment in segments}
    lanes = [int(number not in parents) for number in range(len(segments))]
    tops = [0, *itertools.accumulate(lanes)]  # segments come depth first, so a lane starts after the leaves before it
    for number in reversed(range(len(segments))):
        if segments[number]["parent"] >= 0:
            lanes[segments[number]["parent"]] += lanes[number]
    width = max(segment["position"] + segment["length"] for segment in segments)
    boxes = []
    for segment, top, height in zip(segments, tops, lanes, strict=False):
        place = f'y="{top + 0.07}" height="{height - 0.14:.2f}"'
        title = f"{segment['length']:,} tokens"
        if height > 1:
            title += f", computed once for {height} sequences"
        kind = "shared" if height > 1 else "context"
        start = segment["position"]
        boxes.append(
            f'<rect class="{kind}" x="{start}" width="{segment["length"]}" {place}><title>{title}</title></rect>'
        )
        boxes += [f'<rect class="trained" x="{start + a}" width="{b - a}" {place}/>' for a, b in segment["trained"]]
    image = (
        f'<svg class="plot" viewBox="0 0 {width} {tops[-1]}" preserveAspectRatio="none" role="img" '
        f'aria-label="The sequences of one step, with shared tokens drawn once">{"".join(boxes)}</svg>'
    )
    keys = "".join(f'<span class="key {kind}">{kind}</span>' for kind in _LEGEND)
    held, computed, padded = (packing[key] / packing["steps"] for key in ("tokens", "computed_tokens", "padded_tokens"))
    text = f"A typical step holds {held:,.0f} tokens ({padded:,.0f} with padding); {computed:,.0f} are computed."
    return _figure("One packed step", f'{image}<p class="caption keys">{keys}</p>', text)


def _figure(title: str, body: str, text: str) -> str:
    return f'<figure><figcaption>{title}</figcaption>{body}<p class="caption">{text}</p></figure>'


def findings(report: Report) -> str:
    """Problems by kind, duplicates and secrets, each leading to its rows."""
    pieces = []
    for kind, count in report["problem_counts"].items():
        problems = [problem for problem in report["problems"] if problem["kind"] == kind]
        entries = ((problem["row"], problem["where"], escape(problem["what"])) for problem in problems)
        tone = "error" if problems[0]["bad"] else "warning"
        pieces.append(
            _finding(
                kind[0].upper() + kind[1:],
                count,
                tone,
                problems[0]["fix"],
                entries,
                problems[0].get("buttons", ""),
                problems[0]["unit"],
            )
        )
    duplicates, secrets = report["duplicates"], report["secrets"]
    for name, exact in (("exact", True), ("near", False)):
        repeats = [repeat for repeat in duplicates["rows"] if repeat["exact"] == exact]
        entries = (
            (repeat["row"], repeat["where"], "repeats " + _link(repeat["of"], f"row {repeat['of']}"))
            for repeat in repeats
        )
        advice = "A row and its duplicates stay on one side of the validation split."
        if report["duplicates_removed"] > (0 if exact else duplicates["exact"]):
            continue  # they are listed as left out
        pieces.append(_finding(f"{name.capitalize()} duplicates", duplicates[name], "warning", advice, entries))
    entries = ((found["row"], found["where"], escape(_counted(found["kinds"]))) for found in secrets["rows"])
    sample = f" {secrets['scanned_rows']:,} rows were searched." if secrets["scanned_rows"] < report["rows"] else ""
    advice = f"A model can repeat what it was trained on. Found: {_counted(secrets['counts'])}.{sample}"
    pieces.append(
        _finding(
            "Secrets and personal details", sum(secrets["counts"].values()), "warning", advice, entries, unit="secrets"
        )
    )
    if not any(pieces):
        pieces.append(views.note("No problem or duplicate was found.", "good"))
    if not secrets["counts"]:
        pieces.append(views.note(f"Secrets: none found. A scan can miss some.{sample}"))
    return views.heading("Findings") + "".join(pieces)


def _finding(
    title: str,
    count: int,
    tone: str,
    advice: str,
    entries: Iterable[tuple[int | None, str, str]],
    buttons: str = "",
    unit: str = "rows",
) -> str:
    if not count:
        return ""
    items = "".join(f"<li>{_link(number, where)}{what and ': '}{what}</li>" for number, where, what in entries)
    head = f'<summary>{escape(title)} <span class="count">{counted(count, unit)}</span></summary>'
    body = f'<p>{escape(advice)}</p>{buttons}<ul tabindex="0">{items}</ul>'
    unfolded = " open" if tone == "error" else ""
    return f'<details class="finding {tone}"{unfolded}>{head}{body}</details>'


def logs(found: Sequence[LogInfo]) -> str:
    rows = ([PurePath(log.project).name, log.agent, log.day, ", ".join(log.models)] for log in found[:200])
    return views.note(f"Logs, before the filters: {len(found):,}") + views.table(
        ["Project", "Agent", "Day", "Models"], rows
    )


def _link(number: int | None, text: str) -> str:
    return escape(text) if number is None else f'<button class="link" data-row="{number}">{escape(text)}</button>'


def _counted(kinds: dict[str, int]) -> str:
    return ", ".join(f"{kind} × {count:,}" for kind, count in kinds.items())


def _sentence(problem: dict[str, Any]) -> str:
    return f"{problem['what'][:1].upper()}{problem['what'][1:].rstrip('.')}. {problem['fix']}"
