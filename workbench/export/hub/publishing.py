"""What goes to the Hub: an export, or a dataset as canonical rows."""

import itertools
import json
import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from workbench.config.data import DataConfig
from workbench.data.rows import Problem
from workbench.errors import InputError
from workbench.export.hub.card import CARD, write_data_card
from workbench.export.hub.privacy import findings, outgoing_files
from workbench.export.hub.upload import Destination, RepoType, upload_folder
from workbench.export.hub.usage import HERE
from workbench.export.record import exports_folder, is_export
from workbench.progress import OnProgress, Progress, ignore
from workbench.public_names import public_name
from workbench.storage import new_folder

log = logging.getLogger(__name__)

_MOST_FINDINGS = 50


@dataclass(frozen=True)
class Preview:
    files: dict[str, int]  # bytes
    findings: list[str]
    card: str


def preview(folder: Path, card: str | None = None, on_progress: OnProgress = ignore) -> Preview:
    on_progress(Progress("Scanning for secrets"))
    card = read_card(folder / CARD) if card is None else card
    files = outgoing_files(folder, card)
    found = list(itertools.islice(findings(files), _MOST_FINDINGS))
    return Preview({file.name: file.size for file in files}, found, card)


def publish(
    folder: Path,
    destination: Destination,
    card: str | None = None,
    token: str | None = None,
    on_progress: OnProgress = ignore,
) -> str:
    """Upload the folder of an export or of `write_data`, with `card` in place of its README. Returns the address."""
    text = read_card(folder / CARD) if card is None else card
    kind: RepoType = "model" if is_export(folder) else "dataset"
    return upload_folder(
        folder, destination, kind, token, lambda repo: text.replace(HERE, f'tuned = "{repo}"'), on_progress
    )


def read_card(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
        raise InputError(path, f"can't be read ({cause})", "Give a Markdown file as the card.") from None


def data_version(config: DataConfig, on_progress: OnProgress = ignore) -> list[str]:
    """Changes when the rows do."""
    from workbench.data import sources

    return [sources.fingerprint(source, config) for source in config.data]


def write_data(config: DataConfig, folder: Path | None = None, on_progress: OnProgress = ignore) -> Path:
    """The rows as training reads them, one JSON Lines file for each part that the sources have."""
    from workbench.data import images, sources
    from workbench.data.quality import cleaning

    if not config.data:
        raise InputError("--data", "no data was given", "Give a file, a folder or the name of an imported set.")
    names = [Path(source).resolve().name if Path(source).exists() else public_name(source) for source in config.data]
    folder = folder or exports_folder() / f"data-{Path(names[0]).stem}"
    counts: Counter[str] = Counter()

    def leave_out(problem: Problem) -> None:
        log.warning("%s: %s.", problem.where, problem.what.rstrip("."))
        counts["bad"] += problem.bad

    with new_folder(folder, replace=True) as scratch:
        for part in dict.fromkeys(part for source in config.data for part in sources.parts(source, config)):
            with (scratch / f"{part}.jsonl").open("w", encoding="utf-8", errors="backslashreplace") as file:
                for row in cleaning.clean_rows(config, part, leave_out, on_progress):
                    file.write(
                        json.dumps(images.written(row.marked_content, images.embedded), ensure_ascii=False) + "\n"
                    )
                    counts[part] += 1
        bad = counts.pop("bad", 0)
        if not counts:
            raise InputError(", ".join(config.data), "holds no usable row", "Check it with `workbench data inspect`.")
        cleaned = {"bad rows left out": bad, "duplicates left out": config.dedupe, "secrets redacted": config.redact}
        write_data_card(scratch, Path(names[0]).stem, counts, {"source": ", ".join(names), **cleaned})
    return folder
