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
        both = loaded._stack.rotations(torch.tensor(POSITIONS, device=loaded.device), None)("full")
        return np.stack([table.chunk(2, dim=-1)[0].cpu().numpy() for table in both])
    import mlx.core as mx

    from workbench.engines.mlx.fast.layers import turns_at

    rope = loaded.model.layers[0].self_attn.rope
    return np.stack([np.array(table)[:, 0] for table in turns_at(rope, mx.array(POSITIONS), len(POSITIONS))])


@pytest.mark.parametrize("kind", ["yarn", "linear", "ntk"])
def test_the_engines_agree(tiny_model, kind):
    of_mlx, of_torch = (tables(tiny_model, engine, rope_scaling=kind, rope_factor=4) for engine in ("mlx", "torch"))
    assert np.abs(of_mlx - of_torch).max() <= 2e-5
    assert np.abs(of_torch - tables(tiny_model, "torch")).max() > 0.1
