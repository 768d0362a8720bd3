"""Training from a script."""

import datetime
import io
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from workbench.config.train import TrainConfig
from workbench.data import images
from workbench.data.examples import Example, TokenSequence, check_vocabulary
from workbench.errors import InputError
from workbench.models import model_config, text_config
from workbench.runs.create import changed_for_resume, new_run, settings_in
from workbench.runs.starting_weights import starting_config
from workbench.runs.store.folder import Run
from workbench.runs.train import train_run
from workbench.storage import write_text
from workbench.training.data import OwnExamples, TrainingData
from workbench.training.loop import Callback
from workbench.training.objectives.base import Objective

# Rows or tokenized examples, in a list, a generator, a pandas DataFrame or a `datasets.Dataset`.
Examples = Iterable[Mapping[str, Any]] | Iterable[Example]
Callbacks = Callback | Iterable[Callback]


def train(
    config: TrainConfig | str | Path | None = None,
    *,
    out: str | Path | None = None,
    examples: Examples = (),
    validation: Examples = (),
    objective: Objective | str | None = None,
    callbacks: Callbacks = (),
    **settings: Any,
) -> Run:
    """Train a new run in this process. `settings` are laid over `config`, which may be a saved config's path.

    `examples` and `validation` take the place of `data` and `val_data`. They are rows in any shape that a data file may
    have, or tokenized `Example`s.
    """
    if isinstance(objective, str):
        settings, objective = settings | {"objective": objective}, None
    config = _config(config).replace(**settings)
    parts = {"data": _listed(examples, "examples"), "val_data": _listed(validation, "validation")}
    if parts["data"] and config.data:
        raise InputError("examples", "contradict `data`", "Give one of the two.")
    with new_run(config, out) as run:
        data = _tokenized(run, *parts.values())
        for name, rows in parts.items():
            if rows and not data:
                write_text(run.path / f"{name}.jsonl", _as_lines(rows))
                run.update_config(**{name: run.path / f"{name}.jsonl"})
        train_run(run, _callbacks(callbacks), data, _checked(objective))
    return run


def resume(
    run: Run | str | Path,
    *,
    examples: Iterable[Example] = (),
    validation: Iterable[Example] = (),
    objective: Objective | None = None,
    callbacks: Callbacks = (),
    **changes: Any,
) -> Run:
    """Go on from the last checkpoint. A run keeps neither tokenized examples nor an objective: pass them again."""
    run = run if isinstance(run, Run) else Run.find(run)
    with changed_for_resume(run, changes) as changed:
        data = _tokenized(changed, _listed(examples, "examples"), _listed(validation, "validation"))
        train_run(changed, _callbacks(callbacks), data, _checked(objective))
    return run


def _config(given: object) -> TrainConfig:
    if isinstance(given, str | os.PathLike):
        return settings_in(os.fspath(given))
    if isinstance(given, Mapping):
        return TrainConfig.from_dict(given)
    if not isinstance(given, TrainConfig | None):
        raise InputError("config", f"is of the type {type(given).__name__}", "Give a TrainConfig or a file's path.")
    return given or TrainConfig()


def _listed(given: Any, name: str) -> list[Any]:
    if hasattr(given, "iterrows"):  # a DataFrame, which would yield its column names, and has NaN in empty cells
        return given.astype(object).where(given.notna(), None).to_dict("records")
    if isinstance(given, str | bytes | os.PathLike):
        raise InputError(name, "is a text or a path", f"Pass that as `{'data' if name == 'examples' else 'val_data'}`.")
    if isinstance(given, Mapping) or (not isinstance(given, Iterable | None) and not hasattr(given, "__getitem__")):
        fix = "Give a list of rows or of Examples. Of a DatasetDict, give one split."
        raise InputError(name, f"is of the type {type(given).__name__}", fix)
    items = [] if given is None else list(given)
    if any(isinstance(item, TokenSequence) for item in items):
        raise InputError(name, "holds a bare TokenSequence", "Wrap each as `Example((sequence,))`.")
    return items


def _callbacks(given: Callbacks | None) -> list[Callback]:
    callbacks: list[Any] = list(given) if isinstance(given, Iterable) else [] if given is None else [given]
    if not all(map(callable, callbacks)):
        raise InputError("callbacks", "holds something that can't be called", "Give functions of (trainer, metrics).")
    return callbacks


def _checked(objective: object) -> Objective | None:
    if not isinstance(objective, Objective | None):
        raise InputError("objective", f"{objective!r} is not an Objective", "Give an instance of your subclass.")
    return objective


def _tokenized(run: Run, examples: list[Any], validation: list[Any]) -> TrainingData | None:
    """The run's data if the script has tokenized it itself, and None for rows."""
    are_tokenized = [isinstance(example, Example) for example in (*examples, *validation)]
    if not any(are_tokenized):
        return None
    if not all(are_tokenized):
        raise InputError("examples", "mix rows and tokenized examples", "Give all in one form.")
    config = starting_config(run)
    check_vocabulary([*examples, *validation], text_config(model_config(config.model)).get("vocab_size"))
    return OwnExamples(config, examples, validation)


def _as_lines(rows: Examples) -> str:
    try:
        return "".join(json.dumps(_plain(row)) + "\n" for row in rows)
    except (TypeError, ValueError) as error:
        raise InputError("examples", f"can't be written as JSON ({error})", "Give plain values.") from None


def _plain(value: Any, key: str = "") -> Any:
    """With images as a file in the run's folder can hold them: embedded, or by a path that holds from there."""
    if isinstance(value, Image.Image):
        image = value.convert("RGB") if value.mode in ("CMYK", "YCbCr") else value  # PNG holds neither
        image.save(png := io.BytesIO(), "PNG", exif=value.getexif())
        value = png.getvalue()
    if isinstance(value, np.ndarray | np.generic):  # as a DataFrame holds lists and numbers
        value = value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        return images.data_url(value)
    if isinstance(value, Mapping):
        return {name: _plain(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, key) for item in value]
    is_path = isinstance(value, Path) or (key in ("image", "images") and os.path.lexists(str(value)))
    return str(Path(value).absolute()) if is_path else value
