import json
import re
import shutil
from pathlib import Path

import pytest

from tests.export.test_formats import assert_exact, needs_mlx
from tests.taught import IMAGES, write_image_rows
from workbench.cli import main
from workbench.config.source import SourceConfig
from workbench.data.images import sources
from workbench.data.images.processor import Processor
from workbench.data.sources import read_rows
from workbench.errors import Failure, InputError
from workbench.export.record import ExportConfig
from workbench.export.writing import export
from workbench.inference.session import Chat


@pytest.fixture(scope="module")
def image_rows(tmp_path_factory):
    return write_image_rows(tmp_path_factory.mktemp("images"))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("idefics3", {"vision": "all"}),
        pytest.param("qwen3_vl", {"vision": "all", "engine": "mlx", "method": "dora"}, marks=needs_mlx),
        ("qwen3_5_vl", {"vision": "projector"}),
        ("qwen3_vl", {"vision": "all", "method": "full", "lr": 2e-3}),
    ],
)
def test_transformers_sees_what_training_saw(trained, image_rows, family, settings):
    run = trained(family, data=image_rows, image_size=32, **settings)
    for format in ["merged"] if run.config.method == "full" else ["peft", "merged"]:
        result = export(run, ExportConfig(format=format))
        assert_exact(result)
        assert len(result.checks) == 1 and Processor.load(result.folder).size == 32


def test_verification_notices_a_processor_that_sees_otherwise(sighted, monkeypatch):
    save = Processor.save

    def save_wrongly(processor, folder):
        save(processor, folder)
        file = folder / "preprocessor_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"do_normalize": False}))

    monkeypatch.setattr(Processor, "save", save_wrongly)
    with pytest.raises(Failure, match="Nothing was exported"):
        export(sighted)


@pytest.mark.parametrize("choices", [{"format": "gguf"}, {"format": "mlx"}])
def test_formats_without_images_are_refused(trained, image_rows, choices):
    run = trained("qwen3_5_vl", data=image_rows, image_size=32, vision="projector")
    with pytest.raises(InputError, match=r"images.*merged"):
        export(run, ExportConfig(**choices))


@needs_mlx
@pytest.mark.parametrize(("family", "engine"), [("qwen3_5_vl", "mlx"), ("qwen3_vl", "torch")])
def test_a_run_on_text_alone_still_goes_to_mlx_lm(trained, family, engine):
    run = trained(family, engine=engine)
    assert_exact(export(run, ExportConfig(format="merged")))
    result = export(run, ExportConfig(format="mlx"))
    assert_exact(result)
    assert "takes no images" in result.notices[0]
    assert Chat(result.folder, max_tokens=6).ask("Hello!") == Chat(run, max_tokens=6).ask("Hello!")


@pytest.mark.parametrize("format", ["peft", "merged"])
def test_the_snippet_shows_an_image_to_what_was_uploaded(sighted, hub, tmp_path, monkeypatch, capsys, format):
    assert main(["push", "sighted", "--repo", "ada/tuned", "--format", format, "--no-verify"]) == 0
    card = (hub.repos["ada/tuned"].write_to(tmp_path / "ada/tuned") / "README.md").read_text()
    assert "pipeline_tag: image-text-to-text" in card
    shutil.copytree(sighted.config.model, tmp_path / Path(sighted.config.model).name)
    (tmp_path / "image.png").write_bytes(IMAGES["city"])
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {})
    assert capsys.readouterr().out.strip() == "city<end_of_utterance>"


def test_a_dataset_takes_its_images_along(hub, image_rows, tmp_path):
    assert main(["push", "--data", str(image_rows), "--repo", "ada/rows"]) == 0
    file = hub.repos["datasets/ada/rows"].write_to(tmp_path) / "train.jsonl"
    assert str(image_rows.parent) not in file.read_text()
    kept = [sources(row.content["messages"])[0] for row in read_rows(str(file), SourceConfig())]
    assert [Path(one).read_bytes() for one in kept] == list(IMAGES.values())
