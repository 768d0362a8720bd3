import json

import numpy as np
import pytest
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer

from tests.rendering.helpers import TOOLS, call, chat, reply, system, trained_texts, user, write_rows
from tests.tiny import PLACEHOLDER, SEEING, image_bytes
from workbench.cli import main
from workbench.config.data import DataConfig
from workbench.config.train import TrainConfig
from workbench.data import images
from workbench.data.images import pixels
from workbench.data.prepare import prepare
from workbench.data.render import Renderer
from workbench.errors import InputError


@pytest.fixture(params=SEEING)
def seeing(request, models):
    return models[request.param]


@pytest.fixture
def image(tmp_path):
    def make(seed, size=(16, 16)):
        (path := tmp_path / f"{seed}.png").write_bytes(image_bytes(seed, size))
        return {"type": "image", "image": str(path)}

    return make


def text(words):
    return {"type": "text", "text": words}


def test_the_saved_processor_gives_the_tokens_that_were_trained(prepared, models, image, tmp_path):
    parts = [image(1, (90, 40)), text("Or?"), image(2, (32, 32))]
    messages = [user(parts), reply("One"), user([text("And "), image(3, (20, 70))]), reply("Two")]
    for size, chosen in ((32, messages), (None, messages), (48, [user([image(4, (12, 9))]), reply("Small")])):
        data = prepared([chat(*chosen)], model=models["idefics3"], image_size=size)
        data.renderer.save(saved := tmp_path / f"saved{size}")
        theirs = AutoProcessor.from_pretrained(saved)
        opened = list(map(Image.open, images.sources(chosen)))
        wanted = theirs(text=theirs.apply_chat_template(chosen), images=opened)["input_ids"][0]
        assert data.train[0].sequences[0].tokens.tolist() == wanted
        prompt = Renderer.load(saved).prompt_sequence(chosen[:-1])
        assert prompt.tokens.tolist() == wanted[: len(prompt)] and prompt.images == data.train[0].sequences[0].images
    assert wanted.count(PLACEHOLDER) == 4, "a small image is one tile"


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_vl"])
def test_qwen_gets_a_token_for_each_cell_of_the_shrunk_image(prepared, models, image, family):
    messages = [user([image(1, (128, 64)), text("What?")]), reply("Noise")]
    (sequence,) = prepared([chat(*messages)], model=models[family], image_size=32).train[0].sequences
    theirs = AutoTokenizer.from_pretrained(models[family])
    written = theirs.apply_chat_template(messages, tokenize=False).replace("<|image_pad|>", "<|image_pad|>" * 4 * 2)
    assert sequence.tokens.tolist() == theirs.encode(written)


@pytest.mark.parametrize("template", [None, "plain"])
def test_every_reply_is_trained_with_the_images_before_it_and_no_image_is(prepared, seeing, image, template):
    marker = Renderer.load(seeing).processor.marker
    messages = [system("Look."), user([image(1), text("A?")]), call("Oslo")]
    messages += [{"role": "tool", "content": [text("Shot:"), image(2)]}, reply(f"SAY1 {marker}")]
    messages += [user([text(f"Typed {marker}"), image(3)]), reply("SAY2")]
    data = prepared([chat(*messages, tools=TOOLS), {"text": marker}], model=seeing, chat_template=template)
    sequences = data.train[0].sequences
    first, second, third = trained_texts(data.renderer, sequences)
    assert "Oslo" in first and f"SAY1 {marker}" in second and "SAY2" in third
    assert [one.source for one in sequences[-1].images] == images.sources(messages)
    for one in (*sequences, *data.train[1].sequences):
        assert (one.tokens == PLACEHOLDER).sum() == sum(image.count for image in one.images)
        assert not one.trained[one.tokens == PLACEHOLDER].any()


def test_no_limit_cuts_through_an_image(prepared, models, image, caplog):
    rows = [chat(user([image(1), text("A?")]), reply("B"), user([image(2, (32, 32))])), chat(user("A"), reply("B"))]
    counts = set()
    for limit in range(14, 80, 5):
        data = prepared(rows, model=models["idefics3"], image_size=32, max_length=limit)
        sequence = data.train[0].sequences[0]
        assert (sequence.tokens == PLACEHOLDER).sum() == sum(one.count for one in sequence.images)
        counts.add(len(sequence.images))
    assert counts == {0, 1, 2} and "no room for a reply" in caplog.text


def test_the_windows_of_a_long_conversation_have_their_own_images(prepared, seeing, image):
    turns = [(user([image(n), text(f"<{n}>")]), reply(f"SAY{n}")) for n in range(8)]
    data = prepared([chat(*(one for turn in turns for one in turn))], model=seeing, max_length=150)
    sequences = [sequence for example in data.train for sequence in example.sequences]
    assert len(data.train) > 1 and len(trained_texts(data.renderer, sequences)) == 8
    for sequence in sequences:
        shown = [n for n in range(8) if f"<{n}>" in data.renderer.decode(sequence.tokens)]
        assert [one.source for one in sequence.images] == [turns[n][0]["content"][0]["image"] for n in shown]


def test_pairs_and_prompts_carry_their_images(prepared, seeing, image):
    asked = [user([image(1), text("What?")])]
    rows = [{"prompt": asked, "chosen": [reply("A")], "rejected": [reply("B")]}]
    pair, prompt = (
        prepared(rows, group=TrainConfig, model=seeing, **more)
        for more in ({"objective": "dpo"}, {"objective": "grpo", "reward": "exact_match"})
    )
    wanted = prompt.renderer.prompt_sequence(asked)
    assert np.array_equal(prompt.train[0].sequences[0].identities, wanted.identities)
    assert [one.images for one in pair.train[0].sequences] == [wanted.images] * 2 and wanted.images


def test_bad_images_are_named_by_row_before_training(prepared, models, model, image, tmp_path, monkeypatch):
    rows = [chat(user("Hi"), reply("Ho")), chat(user([image(1)]), reply("Noise"))]
    with pytest.raises(InputError, match=r"line 2: .* takes only text"):
        prepared(rows)
    monkeypatch.setattr(pixels, "MOST_PIXELS", 255)
    with pytest.raises(InputError, match=r"line 2: the image 1.png has more than"):
        prepared(rows, model=models["idefics3"])
    monkeypatch.undo()
    (tmp_path / "1.png").write_bytes(image_bytes(1)[:200])
    with pytest.raises(InputError, match=r"line 2: the image 1.png is broken"):
        prepared(rows, model=models["idefics3"])


def test_a_prompt_takes_bytes_and_data_urls_but_a_text_model_none(models, model, image):
    renderer, content = Renderer.load(models["qwen3_vl"]), image_bytes(1)
    parts = [image(1), *({"type": "image", "image": one} for one in (content, images.data_url(content)))]
    assert len({renderer.prompt_sequence([user([part])]).images for part in parts}) == 1
    with pytest.raises(InputError, match="data URL"):
        renderer.prompt_sequence([user([{"type": "image", "wanted": parts[0]["image"]}])])
    with pytest.raises(InputError, match="takes only text"):
        Renderer.load(model).prompt_sequence([user(parts)])


def test_the_cache_follows_the_images_files(models, image, tmp_path):
    rows = [chat(user([image(n)]), reply("Noise")) for n in (1, 2)]
    config = DataConfig(model=models["idefics3"], data=[write_rows(tmp_path / "rows.jsonl", rows)], skip_bad_rows=True)
    whole = prepare(config).fingerprint
    (tmp_path / "2.png").write_bytes(image_bytes(7))
    assert prepare(config).fingerprint != whole
    (tmp_path / "2.png").unlink()
    assert len(prepare(config).train) == 1
    image(2)
    assert prepare(config).fingerprint == whole


def test_the_commands_show_what_the_samples_images_cost(models, capfd):
    words = ["team-badges", "--model", models["qwen3_vl"], "--image-size", "32"]
    assert main(["data", "inspect", *words, "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert (report["images"], report["image_tokens"], report["problems"]) == (36, 36 * 16, [])
    assert main(["data", "show", *words]) == 0
    assert "128 × 128, read as 32 × 32, 16 tokens" in capfd.readouterr().out
