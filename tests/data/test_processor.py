"""Images' pixels and tokens against transformers' processors, and sequences that hold images."""

import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.tiny import image_bytes
from workbench.data.examples import Example, ImageInput, TokenSequence
from workbench.data.images import pixels
from workbench.data.images.pixels import BadImage, open_image
from workbench.data.images.processor import Processor
from workbench.data.packing import make_pack
from workbench.errors import InputError

TILED = {"model_type": "idefics3", "image_token_id": 3, "vision_config": {"image_size": 16, "patch_size": 4}}
CELLED = {"model_type": "qwen3_vl", "image_token_id": 3}
CELLED["vision_config"] = {"patch_size": 4, "spatial_merge_size": 2, "temporal_patch_size": 2}
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5]}


def processor(folder, config, size):
    (folder / "config.json").write_text(json.dumps(config))
    own = {"max_image_size": {"longest_edge": 16}} if config is TILED else {"patch_size": 4}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": COLOURS | own}))
    return Processor.load(folder, size)


def saved(ours, folder):
    (folder := folder / "saved").mkdir()
    ours.save(folder)
    assert Processor.load(folder).size == ours.size
    return json.loads((folder / "preprocessor_config.json").read_text())


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("size", "shape"),
    [(None, (100, 37)), (None, (5, 9)), (10, (40, 40)), (48, (90, 41)), (48, (7, 200)), (40, (50, 61)), (48, (20, 9))],
)
def test_tiles_equal_those_of_the_saved_processor(tmp_path, size, shape):
    from transformers.models.idefics3 import Idefics3ImageProcessorPil, Idefics3Processor

    ours, content = processor(tmp_path, TILED, size), image_bytes(0, shape)
    image = ours.image(content)
    library = Idefics3ImageProcessorPil.from_dict(saved(ours.within(image.side), tmp_path))
    theirs = library([open_image(content)], return_row_col_info=True)
    np.testing.assert_allclose(ours.pixels(image), theirs["pixel_values"][0], atol=1e-5)

    class Names:
        fake_image_token, global_image_tag = "<fake_token_around_image>", "<global-img>"
        image_token, image_seq_len = "<image>", 4

    assert ours.text(image) == Idefics3Processor.replace_image_token(Names, theirs, 0)
    assert ours.text(image).count("<image>") == image.count


@pytest.mark.parametrize("shape", [(30, 17), (9, 44), (5, 5), (200, 200)])
def test_cells_equal_those_of_the_saved_processor(tmp_path, shape):
    from transformers.models.qwen2_vl import Qwen2VLImageProcessorPil

    ours, content = processor(tmp_path, CELLED, 48), image_bytes(0, shape)
    theirs = Qwen2VLImageProcessorPil.from_dict(saved(ours, tmp_path))([open_image(content)])
    image = ours.image(content)
    np.testing.assert_allclose(ours.pixels(image), theirs["pixel_values"], atol=1e-5)
    assert [[1, image.height // 4, image.width // 4]] == np.asarray(theirs["image_grid_thw"]).tolist()


def test_the_size_bounds_the_longest_side_and_scales_nothing_up(tmp_path):
    tiles, cells = processor(tmp_path, TILED, 48), processor(tmp_path, CELLED, 48)
    assert [tiles.image(image_bytes(0, shape)).count for shape in [(9, 9), (30, 9), (99, 99)]] == [4, 12, 40]
    assert [cells.image(image_bytes(0, shape)).count for shape in [(9, 9), (96, 16), (999, 1)]] == [1, 6, 6]


def test_an_image_that_changed_is_refused(tmp_path):
    ours, file = processor(tmp_path, TILED, None), tmp_path / "cat.png"
    file.write_bytes(image_bytes(0))
    image = ours.image(str(file))
    file.write_bytes(image_bytes(1))
    with pytest.raises(InputError, match=r"cat\.png: has changed"):
        ours.pixels(image)


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 128)), "PNG", (127, 127, 127)),
        (Image.new("L", (4, 4), 90), "PNG", (90, 90, 90)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.fromarray(np.array([[1024, 0, 4096]], np.uint16)), "PNG", (64, 64, 64)),
    ],
)
def test_colours(image, kind, colour):
    np.testing.assert_allclose(open_image(encoded(image, kind)).getpixel((0, 0)), colour, atol=2)


def test_exif_turns_an_image_upright():
    lying, exif = Image.new("RGB", (32, 16), "blue"), Image.Exif()
    lying.paste("red", (0, 0, 16, 16))
    exif[0x0112] = 6  # its left is the top
    upright = open_image(encoded(lying, "JPEG", exif=exif))
    assert upright.size == (16, 32)
    assert upright.getpixel((8, 4))[0] > 200 > upright.getpixel((8, 28))[0]


def test_bad_images_say_what_is_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr(pixels, "MOST_PIXELS", 1000)
    cases = {"missing": str(tmp_path / "no.png"), "not an image": b"words", "broken": image_bytes()[:200]}
    for what, source in (cases | {"million pixels": image_bytes(0, (40, 40))}).items():
        with pytest.raises(BadImage, match=what):
            open_image(source)


def of(*parts):
    """A number is a trained token, and a letter an image of 18 tokens in three rows."""
    images = [ImageInput(b"", part, 0, 0, 0, 0, 18, 6) for part in parts if isinstance(part, str)]
    tokens = np.concatenate([[9], *([0] * 18 + [9] if isinstance(part, str) else [part] for part in parts)])
    return TokenSequence(tokens, tokens > 0, tuple(images))


def test_truncation_never_cuts_through_an_image():
    whole = of("a", 1, "b", 2)
    for length in range(len(whole) + 1):
        cut = whole.truncated(length)
        assert length - 18 < len(cut) <= length
        assert (cut.tokens == 0).sum() == 18 * len(cut.images)
    with pytest.raises(ValueError, match="18 placeholders"):
        TokenSequence(whole.tokens[:30], whole.trained[:30], whole.images)


def test_a_prefix_is_shared_only_where_the_images_are_equal():
    def computed(*sequences):
        return len(make_pack([Example((one,)) for one in sequences]).tokens)

    assert (computed(of("a", 1), of("a", 2)), computed(of("a", 1), of("b", 1))) == (20, 40)


@settings(max_examples=40)
@given(st.lists(st.lists(st.sampled_from([1, 2, "a", "b"]), min_size=1, max_size=5), min_size=1, max_size=5))
def test_each_target_sees_its_own_images_at_its_own_positions(described):
    pack = make_pack([Example((of(*parts),)) for parts in [["a"], *described]])
    labels = [(image.digest, row) for image in pack.packed_images.images for row in range(18)] + [None]
    for sequence, targets in zip(pack.sequences, pack.sequence_targets, strict=True):
        last = pack.target_nodes[targets[-1]]
        path = pack.path(np.searchsorted(pack.bounds, last, "right") - 1)
        nodes = np.concatenate([np.arange(*pack.bounds[one : one + 2]) for one in path])[: len(sequence) - 1]
        own = {place: (one.digest, row) for one, places in sequence.placed() for row, place in enumerate(places)}
        assert [labels[row] for row in pack.packed_images.rows[nodes]] == [
            own.get(place) for place in range(len(nodes))
        ]
        assert (pack.packed_images.axes[:, nodes] == sequence.axes()[:, :-1]).all()
