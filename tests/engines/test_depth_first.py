"""A tree that is larger than a pass, against the plain library model and against the same tree in one pass."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.engines.reference import assert_matches_library, assert_same, engine_pass, sample_examples, trained_engine
from tests.engines.test_images import examples as examples_with_images
from tests.tiny import make_model
from workbench.data.examples import Example, TokenSequence
from workbench.data.packing import make_pack
from workbench.data.pieces import Tree, make_piece, visits


def comb(turns=6, turn=17, reply=5):
    """A log under a template that rewrites its history: each reply is a short branch off one long path."""
    random = np.random.default_rng(0)
    history, sequences = np.zeros(0, int), []
    for _ in range(turns):
        history = np.append(history, random.integers(3, 500, turn))
        sequences.append(TokenSequence.prompt(history).followed_by(random.integers(3, 500, reply)))
    return [Example(tuple(sequences))]


@st.composite
def packs(draw):
    sequences = [np.arange(2)]
    for start in range(draw(st.integers(1, 7))):
        stem = draw(st.sampled_from(sequences))[: draw(st.integers(0, 150))]
        sequences.append(np.append(stem, 1000 * start + np.arange(draw(st.integers(2, 60)))))
    return make_pack([Example((TokenSequence(tokens, tokens % 3 > 0),)) for tokens in sequences])


def ancestry(pack, node):
    segment = np.searchsorted(pack.bounds, node, "right") - 1
    path = np.concatenate([np.arange(*pack.bounds[part : part + 2]) for part in pack.path(segment)])
    return pack.tokens[path[path <= node]].tolist()


@given(packs(), st.integers(1, 120), st.booleans())
def test_each_token_goes_backward_once_and_sees_its_own_ancestors(pack, size, join):
    stack, waiting, trained, targets = [], [], [], []
    for outline, backward in visits(Tree.of(pack).cut(size), size if join else 0):
        piece, nodes = make_piece(pack, outline), sorted(node for part in outline.nodes for node in part)
        assert len(piece.tokens) <= size
        for local in piece.bounds[1:] - 1:
            assert stack[: piece.depth] + ancestry(piece, local) == ancestry(pack, nodes[local])
        if backward:
            trained, targets = trained + nodes, targets + piece.places.tolist()
            assert not outline.spine or waiting.pop() == outline.spine
            assert sum(len(part) for spine in waiting for part in spine) == piece.depth
        else:
            stack[piece.depth :] = piece.tokens[piece.spine].tolist()
            waiting.append(outline.spine)
    assert sorted(trained) == list(range(len(pack.tokens)))
    assert sorted(targets) == list(range(len(pack.target_nodes)))


def test_short_side_branches_ride_with_the_trunk():
    pack = make_pack(comb(turns=40))
    assert len(pack.parents) > 70
    assert len(Tree.of(pack).cut(200)) <= len(pack.tokens) // 200 + 2


@pytest.mark.parametrize("family", ["llama", "gemma3", "deepseek_v3", "qwen3_5"])
@pytest.mark.parametrize(
    "settings",
    [{"pack_tokens": 9}, {"pack_tokens": 48, "recompute": "all", "block_size": 16, "chunk_size": 10}],
    ids=str,
)
def test_families(engine_name, family_model, family, settings, tmp_path):
    engine = trained_engine(family_model(family), engine_name, **settings)
    assert_matches_library(engine, tmp_path, sample_examples() + comb())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5", {"method": "full"}),
        ("qwen3_5", {"layers": 1, "recompute": "attention"}),
        ("qwen3", {"targets": ("k_proj",), "recompute": "mlp"}),
        ("qwen3", {"method": "dora", "bits": 4, "packing": "flat"}),
    ],
    ids=str,
)
def test_methods(engine_name, family_model, family, settings, tmp_path):
    assert_matches_library(trained_engine(family_model(family), engine_name, pack_tokens=24, **settings), tmp_path)


@pytest.mark.parametrize(("family", "vision"), [("idefics3", "frozen"), ("qwen3_vl", "all")])
def test_a_cut_through_an_image(engine_name, family_model, family, vision, tmp_path):
    engine = trained_engine(family_model(family), engine_name, pack_tokens=11, vision=vision)
    assert_matches_library(engine, tmp_path, examples_with_images(family_model(family)))


def test_long_rope_goes_by_the_whole_sequence(engine_name, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 500.0, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = make_model(tmp_path / "model", "phi3", rope_parameters=rope, original_max_position_embeddings=44)
    assert_matches_library(trained_engine(model, engine_name, packing="flat", pack_tokens=20), tmp_path / "saved")


@pytest.mark.parametrize("reference", [False, True])
def test_scores(engine_name, family_model, reference):
    pack = make_pack(sample_examples() + comb())
    engines = (trained_engine(family_model("qwen3_5"), engine_name, pack_tokens=size) for size in (24, 1000))
    cut, whole = (engine.score(pack, reference) for engine in engines)
    np.testing.assert_allclose(cut.logprobs, whole.logprobs, atol=1e-4)
    assert cut.likeliest.tolist() == whole.likeliest.tolist()


@pytest.mark.parametrize("examples", [sample_examples(), comb()], ids=["apart", "parted by the cut"])
def test_weights_may_depend_on_a_whole_example(engine_name, tiny_model, examples):
    pack = make_pack(examples)

    def weights(logprobs):
        spread = iter(pack.spread(logprobs))
        sums = [sum(next(spread).sum() for _ in example.sequences) for example in examples]
        return pack.collect(
            [np.sin(total / 50) for total, example in zip(sums, examples, strict=True) for _ in example.sequences]
        )

    def run(size):
        engine = trained_engine(tiny_model, engine_name, pack_tokens=size)
        return engine.forward_backward(pack, weights)().sum(), engine.gradients()

    assert_same(run(24), run(1000))


def test_a_trunk_drops_the_same_inputs_both_times(engine_name, tiny_model):
    """If it didn't, the gradient would not be that of the loss."""
    engine = trained_engine(tiny_model, engine_name, pack_tokens=24, dropout=0.4)
    state = engine.state()
    gradients = engine_pass(engine, sample_examples())[1]
    norm = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients.values()))

    def loss_at(distance):
        moved = {f"weights/{name}": state[f"weights/{name}"] + distance * gradients[name] / norm for name in gradients}
        engine.load_state(state | moved)
        return engine_pass(engine, sample_examples())[0]

    assert (loss_at(0.005) - loss_at(-0.005)) / 0.01 == pytest.approx(norm, rel=0.01)


@pytest.mark.parametrize("settings", [{"pack_tokens": 24}, {"memory_limit": 0.01}], ids=str)
def test_a_step_is_one_pack_whatever_the_limits(engine_name, tiny_model, settings):
    examples = sample_examples(scale=4)
    (pack,) = trained_engine(tiny_model, engine_name, **settings).make_packs(examples)
    assert len(pack.tokens) == len(make_pack(examples).tokens)


@pytest.mark.parametrize(("family", "bits"), [("qwen3", 4), ("gemma3", 8)], ids=["untied", "tied and scaled"])
def test_quantized_embeddings(engine_name, family_model, family, bits, tmp_path):
    engine = trained_engine(family_model(family), engine_name, bits=bits, quantize_embeddings=True, pack_tokens=48)
    quantized = dict(engine.base_weights())
    assert "model.embed_tokens.weight" in quantized
    assert ("lm_head.weight" in quantized) is not engine.architecture.tied
    assert_matches_library(engine, tmp_path)
