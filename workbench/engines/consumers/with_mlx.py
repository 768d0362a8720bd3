"""mlx-lm, which also quantizes a merged model."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import workbench.engines.mlx  # noqa: F401  (it must prepare for the first import of MLX)

# isort: split
import mlx.core as mx
import mlx_lm
from mlx_lm import utils

from workbench.data.examples import TokenSequence
from workbench.engines.mlx import device


def score(
    folder: Path, base: Path | None, base_config: dict[str, Any], dtype: str, rows: Sequence[TokenSequence]
) -> np.ndarray:
    """The log-probabilities of the rows' trained tokens, by the whole model in `folder` or its adapter on `base`."""
    model, _ = mlx_lm.load(str(base or folder), model_config=base_config, adapter_path=base and str(folder), lazy=True)
    if device.KIND == "cpu":  # the same weights, at fifty times the speed
        model, dtype = utils.dequantize_model(model), "float32"
    if dtype == "float32":
        model.set_dtype(mx.float32)
    scores = []
    for row in rows:
        tokens, targets = mx.array(row.tokens), mx.array(np.flatnonzero(row.trained))
        logits = model(tokens[None])[0, targets - 1].astype(mx.float32)
        chosen = mx.take_along_axis(logits, tokens[targets][:, None], axis=1)[:, 0]
        scores.append(np.array(chosen - mx.logsumexp(logits, axis=1)))
    del model
    mx.clear_cache()
    return np.concatenate(scores)


def quantize(source: Path, folder: Path, bits: int) -> None:
    model, config = utils.load_model(source, lazy=True)
    with contextlib.redirect_stdout(sys.stderr):
        model, config = utils.quantize_model(model, config, group_size=64, bits=bits)
    utils.save_model(folder, model, donate_model=True)
    utils.save_config(config, folder / "config.json")
