"""A prompt that comes from the cache gets the logits of one that is computed whole, and is not computed again."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from tests.engines.reference import library_model, trained_engine
from tests.tiny import FAMILIES, make_model
from workbench.engines import generation, load_for_inference
from workbench.engines.prompt_cache import PromptCache, Snapshot
from workbench.engines.protocol import Sampling

PREAMBLE = np.random.default_rng(0).integers(10, 500, 150).tolist()
# Full, sliding, recurrent and latent attention, a convolution, shared keys, a family that is not ours, and a scan.
KINDS_OF_LAYER = ["llama", "gemma3", "qwen3_5", "deepseek_v3", "lfm2", "gemma4", "gpt2", "mamba"]
EVERY_FAMILY = [
    pytest.param(family, marks=() if family in KINDS_OF_LAYER else pytest.mark.thorough) for family in FAMILIES
]


class Checked:
    """An engine whose every step is compared with transformers' forward pass, without a cache."""

    def __init__(self, folder, engine_name, scratch, **settings):
        if "mamba" in folder.name:  # PEFT takes no adapter on its layers
            self.engine = load_for_inference(folder, engine_name, "float32")
            self.model = AutoModelForCausalLM.from_pretrained(folder)
        else:
            self.engine = trained_engine(folder, engine_name, **settings)
            self.model = library_model(self.engine, scratch)

    def continued(self, prompts, lengths):
        """Each prompt with a reply of its length, and how many of the prompts' tokens came from the cache."""
        rows, seen, progress = [list(prompt) for prompt in prompts], [[] for _ in prompts], []

        def chooser(row):
            def choose(logits):
                seen[row].append(logits.copy())
                return 2 if len(seen[row]) == lengths[row] else 3 + int(logits[3:].argmax())

            return choose

        sampling, choosers = Sampling(50, stop_tokens=(2,), keep_cache=True), list(map(chooser, range(len(rows))))
        for row, token, _ in self.engine.sample(prompts, sampling, False, choosers, progress.append):
            rows[row].append(token)
        for tokens, logits in zip(rows, seen, strict=True):
            with torch.no_grad():
                expected = self.model(input_ids=torch.tensor([tokens[:-1]])).logits[0, -len(logits) :]
            np.testing.assert_allclose(logits, expected, atol=2e-3)
        return rows, progress[0].cached


def test_a_layer_that_resumes_only_with_one_token_gets_one_at_a_time(family_model, tmp_path, monkeypatch):
    checked = Checked(family_model("mamba"), "torch", tmp_path)
    assert checked.engine._new_decoder(False).chunk_tokens > 1
    monkeypatch.setattr("workbench.engines.torch.compat.resuming_mamba_scan", nullcontext)
    checked = Checked(family_model("mamba"), "torch", tmp_path)
    (history,), _ = checked.continued([PREAMBLE[:30]], [2])
    assert checked.continued([[*history, 7, 8, 9]], [2])[1] == len(history) - 1


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_an_agents_turns_survive_side_requests(engine_name, family_model, family, tmp_path):
    checked = Checked(family_model(family), engine_name, tmp_path)
    (history,), cached = checked.continued([PREAMBLE], [20])
    assert cached == 0
    checked.continued([[5, 6, 7]], [2])
    (longer,), cached = checked.continued([[*history, 7, 8, 9]], [4])
    assert cached == len(history) - 1
    # The template rewrites the reply's header, or the user tries again.
    _, cached = checked.continued([[*longer[: len(history)], 11, 12]], [2])
    assert cached >= len(history) - 1
    # Other sessions share the system prompt. With snapshots, the second one finds where they branch.
    checked.continued([[*PREAMBLE[:100], *range(20, 60)]], [2])
    _, cached = checked.continued([[*PREAMBLE[:100], *range(30, 70)]], [2])
    assert cached == 100


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_rollouts_keep_their_caches_between_turns(engine_name, family_model, family, tmp_path):
    checked = Checked(family_model(family), engine_name, tmp_path)
    prompts = [[*PREAMBLE, *range(20, 20 + size)] for size in (9, 9, 3)] + [[*PREAMBLE, 5]]
    rows, cached = checked.continued(prompts, [3, 17, 6, 1])
    assert cached == 3 * len(PREAMBLE)  # of the distinct prompts
    results = [range(40, 49), range(50, 58), range(60, 70), range(70, 71)]
    _, cached = checked.continued([[*row, *more] for row, more in zip(rows, results, strict=True)], [4, 2, 3, 3])
    assert cached == sum(len(row) - 1 for row in rows)
    checked.continued([[7], PREAMBLE[:30]], [3, 3])  # a row with nothing before its last token


def test_sampling_on_the_device_leaves_a_cache_that_is_right(engine_name, family_model, tmp_path):
    checked = Checked(family_model("qwen3_5"), engine_name, tmp_path)
    rows = [PREAMBLE[:40], PREAMBLE[50:70]]
    for row, token, _ in checked.engine.sample(list(map(tuple, rows)), Sampling(5, keep_cache=True)):
        rows[row].append(token)
    assert checked.continued([[*row, 7] for row in rows], [2, 2])[1] >= 68


def test_a_prefill_that_is_given_up_stops_and_is_not_lost(engine_name, family_model, tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "_SNAPSHOT_EVERY", 32)
    checked = Checked(family_model("qwen3_5"), engine_name, tmp_path)

    def leave(progress):
        if progress.done >= 64:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        next(checked.engine.sample([PREAMBLE], Sampling(), on_prefill=leave))
    assert checked.continued([PREAMBLE], [2])[1] == 64


def test_long_rope_keeps_short_and_long_prompts_apart(engine_name, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 500.0, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = make_model(tmp_path / "model", "phi3", rope_parameters=rope, original_max_position_embeddings=64)
    checked = Checked(model, engine_name, tmp_path, packing="flat")
    checked.continued([PREAMBLE[:40]], [3])
    assert checked.continued([PREAMBLE[:100]], [3])[1] == 0
    assert checked.continued([PREAMBLE], [3])[1] >= 100
    assert checked.continued([PREAMBLE[:50], [*PREAMBLE[:30], *range(20, 90)]], [3, 3])[1] >= 40


def test_new_weights_find_no_old_cache(engine_name, family_model, tmp_path):
    checked = Checked(family_model("llama"), engine_name, tmp_path)
    checked.continued([PREAMBLE], [2])
    checked.engine.load_state(checked.engine.state())
    assert checked.continued([PREAMBLE], [2])[1] == 0


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), max_size=12), st.integers(0, 400), st.booleans())
def test_the_tree_gives_back_what_it_was_given_within_its_budget(prompts, budget, snapshots):
    def copy(arrays, start, stop):
        return [array[start:stop].copy() for array in arrays]

    cache, prefixes = PromptCache(budget, copy), set()
    for prompt in map(np.array, prompts):
        keys = [np.cumsum((prompt + 1) * 4 ** np.arange(len(prompt)))[:, None]]  # each names its whole prefix
        found = cache.find("tuned", prompt, snapshots)
        if found.length:
            assert (
                np.concatenate([piece[0] for piece in found.pieces])[: found.length] == keys[0][: found.length]
            ).all()
            assert not snapshots or found.state == prompt[: found.length].tolist()
        snapshot = Snapshot(prompt.tolist(), 8) if snapshots else None
        cache.add("tuned", prompt, lambda start, stop: copy(keys, start, stop), snapshot)  # noqa: B023
        prefixes |= {tuple(prompt[:length]) for length in range(1, len(prompt) + 1)}
        assert cache.nbytes <= budget and not cache.find("base", prompt, snapshots).length
        if 8 * (len(prefixes) + len(prompts)) <= budget:
            assert cache.find("tuned", prompt, snapshots).length == len(prompt)
            assert snapshots or cache.nbytes == 8 * len(prefixes)
