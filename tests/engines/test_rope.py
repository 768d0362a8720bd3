"""The engines' tables of cosines and sines under each kind of scaling."""

import numpy as np
import pytest
import torch

from workbench.config.engine import EngineConfig
from workbench.engines import load_engine

pytest.importorskip("workbench.engines.mlx.engine")
POSITIONS = np.arange(256)


def tables(model, engine, **scaling):
    loaded = load_engine(EngineConfig(model=model, engine=engine, dtype="float32", **scaling), longest=64)
    if engine == "torch":
        parts, positions = loaded._stack.parts, torch.tensor(POSITIONS, device=loaded.device)
        found = parts.layer_inputs(torch.zeros_like(positions), positions)(parts.layers[0])
        both = found.cos, found.sin
        return np.stack([table.chunk(2, dim=-1)[0].cpu().numpy() for table in both])
    import mlx.core as mx

    from workbench.engines.mlx.fast.layers import cos_and_sin

    rope = loaded.model.layers[0].self_attn.rope
    return np.stack([np.array(table)[:, 0] for table in cos_and_sin(rope, mx.array(POSITIONS), len(POSITIONS))])


@pytest.mark.parametrize("kind", ["yarn", "linear", "ntk"])
def test_the_engines_agree(tiny_model, kind):
    of_mlx, of_torch = (tables(tiny_model, engine, rope_scaling=kind, rope_factor=4) for engine in ("mlx", "torch"))
    assert np.abs(of_mlx - of_torch).max() <= 2e-5
    assert np.abs(of_torch - tables(tiny_model, "torch")).max() > 0.1
