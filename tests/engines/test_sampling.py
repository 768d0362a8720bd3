import numpy as np
import pytest
import torch

from tests.engines.reference import library_model, trained_engine
from tests.tiny import TUNED
from workbench.engines.protocol import Sampling

PROMPTS = [list(range(*span)) for span in [(10, 40), (100, 105), (10, 40), (50, 67), (200, 209)]]


def replies(engine, prompts, reference=False, **settings):
    found = [[] for _ in prompts]
    for row, token, finish in engine.sample(prompts, Sampling(**{"max_tokens": 8} | settings), reference):
        found[row].append(token)
        assert (finish is None) == (
            token not in settings.get("stop_tokens", ()) and len(found[row]) < settings.get("max_tokens", 8)
        )
    return found


@torch.no_grad()
def greedy(model, prompt, count=8):
    """With no cache."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(model(input_ids=torch.tensor([tokens])).logits[0, -1].argmax().item())
    return tokens[len(prompt) :]


@pytest.mark.parametrize("family", [*TUNED, "gpt2", "gpt_bigcode"])
def test_a_batch_equals_the_library_while_rows_leave(engine_name, family_model, family, tmp_path):
    engine = trained_engine(family_model(family), engine_name)
    model = library_model(engine, tmp_path)
    whole = [greedy(model, prompt) for prompt in PROMPTS]
    stops = whole[1][2], whole[3][4]
    expected = [next((reply[: n + 1] for n in range(8) if reply[n] in stops), reply) for reply in whole]
    assert replies(engine, PROMPTS, stop_tokens=stops) == expected


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5"])
def test_turns_of_a_chat_reuse_the_cache_rightly(engine_name, family_model, family, tmp_path):
    engine = trained_engine(family_model(family), engine_name)
    model, prompt = library_model(engine, tmp_path), list(range(10, 262))  # the reply makes the cache grow
    (first,) = replies(engine, [prompt])
    assert first == greedy(model, prompt)
    for turn in ([*prompt, *first, 7, 8, 9], [*prompt[:20], 5], [*prompt[:20], 5]):  # on, edited, and retried
        assert replies(engine, [turn]) == [greedy(model, turn)]


def test_base_and_tuned_can_take_turns(engine_name, family_model, tmp_path):
    engine = trained_engine(family_model("llama"), engine_name)
    model = library_model(engine, tmp_path)
    sides = [engine.sample(PROMPTS[:1], Sampling(8), reference) for reference in (False, True)]
    tuned, base = np.array([[sampled.token for sampled in pair] for pair in zip(*sides, strict=True)]).T.tolist()
    assert tuned == greedy(model, PROMPTS[0])
    with model.disable_adapter():
        assert base == greedy(model, PROMPTS[0]) != tuned


def test_draws_follow_the_models_distribution_and_the_seed(engine_name, tiny_model, tmp_path):
    engine = trained_engine(tiny_model, engine_name)
    with torch.no_grad():
        logits = library_model(engine, tmp_path)(input_ids=torch.tensor(PROMPTS[1:2])).logits[0, -1]
    shares, order = (part.numpy() for part in (logits / 0.3).softmax(-1).sort(descending=True))

    def draw(**settings):
        return np.ravel(replies(engine, PROMPTS[1:2] * 1000, max_tokens=1, temperature=0.3, **settings))

    drawn = draw(top_k=3)
    np.testing.assert_allclose(
        [np.mean(drawn == token) for token in order[:3]], shares[:3] / shares[:3].sum(), atol=0.06
    )
    assert set(draw(top_p=float(shares[0] + shares[1] / 2))) == set(order[:2])
    assert (draw(top_k=3) == drawn).all()
    assert (draw(top_k=3, seed=1) != drawn).any()
