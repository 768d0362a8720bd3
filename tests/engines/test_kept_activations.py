"""What PyTorch holds between a forward and a backward pass, against what the planner counts on."""

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.engines.reference import trained_engine
from workbench.data.examples import Example, TokenSequence
from workbench.data.packing import make_pack

TOKENS = 256


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        out = operation(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(out)):
            self.storages[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return out

    def living_bytes(self):
        return sum(size for storage, size in self.storages.items() if not storage.expired())


def held_and_planned(model, recompute):
    """Numbers for each token."""
    engine = trained_engine(model, "torch", recompute=recompute, compile=False)
    sequence = TokenSequence(np.arange(3, 4 + TOKENS), np.ones(TOKENS + 1))
    held = []

    def weigh(logprobs):  # called between the passes
        held.append(allocations.living_bytes())
        return np.ones_like(logprobs)

    with Allocations() as allocations:
        engine.forward_backward(make_pack([Example((sequence,))]), weigh)()
    layers = zip(engine.architecture.layers, engine.plan.recomputed(TOKENS), strict=True)
    planned = sum(engine.plan._layer_numbers(layer, mode, TOKENS)[0] for layer, mode in layers)
    return np.array([held[0] / 4 / TOKENS, planned])


@pytest.mark.parametrize("recompute", ["none", "mlp"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gemma4", "gpt2"])
def test_a_pass_keeps_little_more_than_is_planned(family_model, family, recompute):
    # The difference leaves out the weights, and all else that recomputing doesn't free.
    model = family_model(family)
    held, planned = held_and_planned(model, recompute) - held_and_planned(model, "all")
    assert held <= 1.25 * planned
