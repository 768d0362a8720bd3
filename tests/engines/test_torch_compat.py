"""What happens when a library drops one of the private parts that the PyTorch engine uses."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, modeling_utils

from tests.engines.reference import assert_matches_library, engine_pass, sample_examples, trained_engine
from workbench.engines.torch import compat
from workbench.errors import Failure


def test_the_private_parts_are_there_in_the_tested_versions():
    names = ["_flash_attention_forward", "_flash_attention_backward", "_scaled_dot_product_cudnn_attention"]
    assert all(compat._operator("aten", name) for name in [*names, f"{names[-1]}_backward"])
    assert compat.has_cpu_attention() and torch._fused_adamw_
    warmup = modeling_utils.caching_allocator_warmup
    with compat.without_allocator_warmup():
        assert modeling_utils.caching_allocator_warmup is not warmup
    assert modeling_utils.caching_allocator_warmup is warmup


def test_without_private_operators_the_cpu_trains_as_before(family_model, tmp_path, monkeypatch):
    """On the tiles that MPS uses."""
    monkeypatch.setattr(compat, "_operator", lambda space, name: None)
    assert_matches_library(trained_engine(family_model("gemma3"), "torch", block_size=16, pack_tokens=40), tmp_path)


def test_a_missing_gpu_operator_is_named(monkeypatch):
    monkeypatch.setattr(compat, "_operator", lambda space, name: None)
    with pytest.raises(Failure, match="has no operator _scaled_dot_product_cudnn_attention"):
        compat.cudnn_attention(*torch.zeros(3, 1, 1, 1, 8), causal=True, scale=1.0)


def test_the_public_adamw_takes_the_same_steps(tiny_model, monkeypatch):
    def weights_after_two_steps():
        engine = trained_engine(tiny_model, "torch", weight_decay=0.1)
        for _ in range(2):
            engine_pass(engine, sample_examples())
            engine.step(1e-2)
        return engine.state()

    fused = weights_after_two_steps()
    monkeypatch.delattr(torch, "_fused_adamw_")
    for name, array in weights_after_two_steps().items():
        np.testing.assert_allclose(array, fused[name], atol=1e-4)


def test_attention_is_switched_for_a_while():
    config = AutoConfig.for_model("llama", attn_implementation="sdpa")
    with compat.attention_implementation(config, "eager"):
        assert config._attn_implementation == "eager"
    assert config._attn_implementation == "sdpa"
    with pytest.raises(Failure, match="transformers"), compat.attention_implementation(object(), "eager"):
        pass
