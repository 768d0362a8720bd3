"""Training from a script."""

import io
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from PIL import Image

from workbench.config.train import TrainConfig
from workbench.data import images
from workbench.data.examples import Example
from workbench.errors import InputError
from workbench.runs.create import changed_for_resume, new_run, resolve_start
from workbench.runs.store.folder import Run
from workbench.runs.train import train_run
from workbench.storage import write_text
from workbench.training.data import OwnExamples, TrainingData
from workbench.training.loop import Callback
from workbench.training.objectives.base import Objective

Examples = Sequence[Mapping[str, Any]] | Sequence[Example]


def train(
    config: TrainConfig | None = None,
    *,
    out: str | Path | None = None,
    examples: Examples = (),
    validation: Examples = (),
    objective: Objective | str | None = None,
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> Run:
    """Train a new run in this process. `settings` are laid over `config`.

    `examples` and `validation` take the place of `data` and `val_data`. They are rows in any shape that a data file may
    have, or tokenized `Example`s.
    """
    if isinstance(objective, str):
        settings, objective = settings | {"objective": objective}, None
    config = (config or TrainConfig()).replace(**settings)
    if examples and config.data:
        raise InputError("examples", "contradict `data`", "Give one of the two.")
    with new_run(config, out) as run:
        data = _own_examples(run, examples, validation)
        for name, rows in (("data", examples), ("val_data", validation)):
            if rows and not data:
                write_text(run.path / f"{name}.jsonl", _as_lines(rows))
                run.update_config(**{name: run.path / f"{name}.jsonl"})
        train_run(run, callbacks, data, objective)
    return run


def resume(
    run: Run | str | Path,
    *,
    examples: Sequence[Example] = (),
    validation: Sequence[Example] = (),
    objective: Objective | None = None,
    callbacks: Sequence[Callback] = (),
    **changes: Any,
) -> Run:
    """Go on from the last checkpoint. A run keeps neither tokenized examples nor an objective: pass them again."""
    run = run if isinstance(run, Run) else Run.find(run)
    with changed_for_resume(run, changes) as changed:
        train_run(changed, callbacks, _own_examples(changed, examples, validation), objective)
    return run


def _own_examples(run: Run, examples: Examples, validation: Examples) -> TrainingData | None:
    if not any(isinstance(example, Example) for example in (*examples, *validation)):
        return None
    if not all(isinstance(example, Example) for example in (*examples, *validation)):
        raise InputError("examples", "mix rows and tokenized examples", "Give all in one form.")
    return OwnExamples(
        resolve_start(run.config), cast(Sequence[Example], examples), cast(Sequence[Example], validation)
    )


def _as_lines(rows: Examples) -> str:
    try:
        return "".join(json.dumps(_plain(row)) + "\n" for row in rows)
    except (TypeError, ValueError) as error:
        raise InputError("examples", f"can't be written as JSON ({error})", "Give plain values.") from None


def _plain(value: Any, key: str = "") -> Any:
    """With images as a file in the run's folder can hold them: embedded, or by a path that holds from there."""
    if isinstance(value, Image.Image):
        drawn = value.convert("RGB") if value.mode in ("CMYK", "YCbCr") else value  # PNG holds neither
        drawn.save(png := io.BytesIO(), "PNG", exif=value.getexif())
        value = png.getvalue()
    if isinstance(value, bytes):
        return images.data_url(value)
    if isinstance(value, Mapping):
        return {name: _plain(one, name) for name, one in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(one, key) for one in value]
    is_path = isinstance(value, Path) or (key in ("image", "images") and os.path.lexists(str(value)))
    return str(Path(value).absolute()) if is_path else value
