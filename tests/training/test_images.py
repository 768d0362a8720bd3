"""Every objective, and all that surrounds it, carries a prompt's images."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.tiny import image_bytes, make_model
from tests.training.helpers import assert_same_run, curve
from workbench import InputError, Trainer, resume, train
from workbench.runs.preflight import fit_check
from workbench.runs.preflight.dry_run import dry_run

ANSWERS = ["good", "city"]


@pytest.fixture(scope="module")
def seeing_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("tiny-seeing"), "idefics3")


@pytest.fixture
def config(config, seeing_model):
    return config.replace(model=seeing_model, data=(), val_fraction=0, batch_size=2, schedule="constant", eval_every=0)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in (0, 1):
        (tmp_path / f"{seed}.png").write_bytes(image_bytes(seed))
    return ["0.png", "1.png"]


def rows(images):
    """Only the image tells which answer is right."""
    return [{"image": image, "question": "What?", "answer": word} for image, word in zip(images, ANSWERS, strict=True)]


def test_sft_learns_from_images_and_shows_it_in_sample_replies(config, files, engine_name):
    samples = {"sample_prompt": ["What?"] * 2, "sample_image": files, "max_new_tokens": 4}
    run = train(config, examples=rows(files), engine=engine_name, steps=30, **samples)
    assert [sample["reply"].strip() for sample in run.samples()] == ANSWERS


def test_a_script_gives_images_as_paths_bytes_or_images(config, files):
    contents = [image_bytes(seed) for seed in (0, 1)]
    forms = files, contents, [Image.open(io.BytesIO(content)) for content in contents], files[::-1]
    *same, swapped = (curve(train(config, examples=rows(images), steps=1))[0] for images in forms)
    assert same == pytest.approx([same[0]] * 3, rel=1e-6) and abs(swapped - same[0]) > 1e-3


def test_dpo_keeps_a_reference_for_each_image_and_resumes(config, files, engine_name):
    pairs = [{"images": [file], "prompt": "What?", "chosen": "good", "rejected": "city"} for file in files]
    config = config.replace(objective="dpo", engine=engine_name, lr=1e-3)
    run = resume(train(config, examples=pairs, steps=1), steps=3)
    assert curve(run)[0] == pytest.approx(np.log(2), abs=1e-5)  # one reference for both would be wrong for one
    assert_same_run(run, train(config, examples=pairs, steps=3))


def test_resuming_refuses_a_changed_image(config, files, tmp_path):
    run = train(config, examples=rows(files), steps=1)
    (tmp_path / files[0]).write_bytes(image_bytes(7))
    with pytest.raises(InputError, match="has changed"):
        resume(run, steps=2)


def test_grpo_draws_scores_and_trains_with_the_image(config, files, tmp_path, engine_name):
    (tmp_path / "mine.py").write_text("def red(images): return [own[0].getpixel((0, 0))[0] for own in images]")
    config = config.replace(objective="grpo", engine=engine_name, reward=["mine.py:red", "length:9"], generations=3)
    run = train(config, examples=rows(files), steps=1, max_new_tokens=6)
    reds = {Image.open(file).getpixel((0, 0))[0] for file in files}
    assert {rollout["rewards"]["red"] for rollout in run.rollouts()} == reds and curve(run, "grad_norm")[0] > 0
    assert {rollout["prompt"] for rollout in run.rollouts()} == {"What?"}

    trainer = Trainer.load(run.config.replace(temperature=1e-6, max_new_tokens=16))
    batch = trainer.objective.prepare(trainer._batch(1), 1)
    assert len({rollout["reply"] for rollout in trainer.objective.latest_rollouts()}) == 2
    assert len({rollout.sequences[0].images for rollout in batch.examples}) == 2


def test_the_fit_check_counts_an_images_tokens(config):
    config = config.replace(data="team-badges", steps=2)
    small, large = (fit_check.advise(config.replace(image_size=size)).longest for size in (16, 48))
    assert large - small == 36  # nine more tiles of four tokens
    assert dry_run(config).peak_memory


def test_a_bad_sample_image_is_refused_before_training(config, tiny_model, files):
    for model, file, message in ((config.model, "absent.png", "missing"), (tiny_model, files[0], "only text")):
        with pytest.raises(InputError, match=f"--sample-image: .*{message}"):
            train(config, model=model, data="pirate-chat", sample_prompt="What?", sample_image=file)
