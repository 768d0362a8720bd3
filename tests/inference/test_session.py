import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from tests.hub import Repo
from tests.taught import CALL, GREETING, IMAGE_QUESTION, IMAGES, TOOLS
from tests.tiny import _tokenizer, make_model
from workbench import train
from workbench.cli import main
from workbench.config.source import SourceConfig
from workbench.data.images import sources
from workbench.data.sources import read_rows
from workbench.errors import InputError
from workbench.inference.session import Chat
from workbench.replies.streaming import GrowingText
from workbench.terminal import printable


@given(st.text(st.characters(codec="utf-8")), st.sampled_from(["", "ab", "🦜!"]), st.text("ab🦜!", max_size=6))
def test_text_only_grows_and_ends_before_a_stop(start, stop, end):
    tokenizer, written = _tokenizer(), start + end
    text, shown = GrowingText(tokenizer.decode, [stop]), [""]
    for token in tokenizer.encode(written).ids:
        if not text.stop:
            text.add(token)
            shown.append(text.so_far())
    assert text.whole() == (written.partition(stop)[0] if stop else written)
    assert all(text.whole().startswith(part) for part in shown)


def test_a_reply_streams_in_whole_characters_and_differs_from_the_base(taught, engine_name):
    chat = Chat(taught, engine=engine_name, max_tokens=40)
    pieces = list(chat.stream("Hello"))
    assert "".join(pieces) == GREETING
    assert 1 < len(pieces) < chat.last_reply.tokens - 1
    assert chat.messages[-1] == {"role": "assistant", "content": GREETING}

    chat.undo()
    chat.base = True
    assert chat.ask() == Chat(taught.config.model, engine=engine_name, max_tokens=40).ask("Hello") != GREETING


def test_a_tool_is_called_and_its_result_used(taught, engine_name):
    chat = Chat("taught", tools=[TOOLS[0]["function"]], engine=engine_name)
    assert chat.ask("Weather?").startswith("<tool_call>")
    assert chat.calls == [CALL["function"]]
    chat.add_result("rain")
    assert chat.ask() == "It rains."
    with pytest.raises(InputError, match="no call waits"):
        chat.add_result("sun")


def test_a_reply_that_is_broken_off_can_be_tried_again(taught, engine_name):
    chat = Chat(taught, engine=engine_name)
    pieces = chat.stream("Hello")
    first = next(pieces)
    pieces.close()
    assert chat.messages[-1]["content"] == first
    chat.undo()
    assert chat.ask() == GREETING


def test_sampling_settings(taught):
    assert Chat(taught, stop="dich").ask("Hello") == "Grüß "
    first, second, third = (Chat(taught, temperature=5, max_tokens=12, seed=seed).ask("Hello") for seed in (1, 1, None))
    assert first == second != third
    assert Chat(taught, temperature=5, top_k=1).ask("Hello") == GREETING


def test_a_checkpoint_answers_as_it_was_then(taught):
    assert Chat("taught@5", max_tokens=30).ask("Hello") != GREETING == Chat("taught@last").ask("Hello")


def test_adapters_from_peft_and_mlx_lm(taught, tmp_path, engine_name):
    peft, mlx = tmp_path / "peft", tmp_path / "mlx"
    peft.mkdir(), mlx.mkdir()
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copy(taught.result() / name, peft)
    weights = {
        name.removeprefix("base_model.model.").removesuffix(".weight").lower(): np.ascontiguousarray(array.T)
        for name, array in load_file(peft / "adapter_model.safetensors").items()
    }
    save_file(weights, mlx / "adapters.safetensors")
    (mlx / "adapter_config.json").write_text(json.dumps({"lora_parameters": {"rank": 16, "scale": 2.0}}))

    assert Chat(peft, engine=engine_name).ask("Hello") == GREETING
    with pytest.raises(InputError, match="--base-model"):
        Chat(mlx, engine=engine_name)
    assert Chat(mlx, engine=engine_name, base_model=taught.config.model).ask("Hello") == GREETING


def test_an_adapter_on_the_hub(taught, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    assert main(["push", "taught", "--repo", "ada/tuned", "--no-verify"]) == 0
    base = Path(taught.config.model)
    hub.repos["ada/base"] = Repo(True, {file.name: file.read_bytes() for file in base.iterdir()})
    chat = Chat("ada/tuned", base_model="ada/base")
    assert (chat.ask("Hello"), chat.model.name) == (GREETING, "ada/tuned")


def test_the_reply_depends_on_the_image(sighted, engine_name):
    chat = Chat(sighted, engine=engine_name, max_tokens=8)
    for answer, content in IMAGES.items():  # the first two prompts have the same tokens, which a cache must not trust
        chat.messages = []
        assert chat.ask(IMAGE_QUESTION, images=[content]).strip() == answer


def test_the_command_takes_images(sighted, taught, tmp_path, capsys, monkeypatch):
    good, city = (Path(sighted.config.data[0]).with_name(f"{name}.png") for name in ("good", "city"))
    capsys.readouterr()
    assert main(["chat", "sighted", "--prompt", IMAGE_QUESTION, "--image", str(good)]) == 0
    assert capsys.readouterr().out.strip() == "good"

    typed = ["/image nowhere.png", f"/image '{city}'", IMAGE_QUESTION, "/correct fixes", "A town."]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(typed) + "\n"))
    assert main(["chat", "sighted"]) == 0
    assert capsys.readouterr().out.strip() == "city"
    (row,) = read_rows("fixes", SourceConfig())
    assert [Path(kept).read_bytes() for kept in sources(row.content["messages"])] == [IMAGES["city"]]

    for run, image, message in [("taught", good, "takes only text"), ("sighted", __file__, "is not an image")]:
        assert main(["chat", run, "--prompt", "Hi", "--image", str(image)]) == 2
        assert message in capsys.readouterr().err


def test_a_conversation_stays_within_the_context(tmp_path):
    chat = Chat(make_model(tmp_path, template="smollm2", max_position_embeddings=128))
    with pytest.raises(InputError, match="no room"):
        chat.ask("x" * 200)
    assert chat.messages == []
    chat.ask("Hi")
    assert (chat.last_reply.finish, chat.last_reply.prompt_tokens + chat.last_reply.tokens) == ("length", 128)


def test_reasoning_that_the_template_opens_is_reasoning(tmp_path):
    chat = Chat(make_model(tmp_path, template="qwen3_5_think"), max_tokens=4)
    assert chat.ask("Hi").startswith("<think>")
    assert chat.messages[-1]["reasoning_content"] and not chat.messages[-1]["content"]


def test_the_command_prints_only_the_reply(taught, capsys):
    capsys.readouterr()
    assert main(["chat", "taught", "--prompt", "Hello", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == GREETING + "\n"


def test_the_interactive_command(taught, capsys, monkeypatch):
    typed = ["/retry", "Weather?", "rain", "/retry", "/correct fixes", "Take a coat.\\", "It rains.", "/clear"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(typed) + "\n"))
    capsys.readouterr()
    assert main(["chat", "taught", "--like-data"]) == 0
    assert capsys.readouterr().out.endswith("</tool_call>\nIt rains.\nIt rains.\n")
    (row,) = read_rows("fixes", SourceConfig())
    assert row.content["tools"] == TOOLS
    assert [message.get("weight") for message in row.content["messages"]] == [None, 0, None, None]
    assert row.content["messages"][-1]["content"] == "Take a coat.\nIt rains."


def test_a_reply_that_was_cut_off_is_good_only_once_it_is_corrected(taught, monkeypatch, caplog):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n/good\n/correct\nAhoy.\n/good\n"))
    assert main(["chat", "taught", "--temperature", "0", "--max-tokens", "1"]) == 0
    (row,) = read_rows("ratings", SourceConfig())
    assert row.content["completion"][0]["content"] == "Ahoy." and "this reply was cut off" in caplog.text


def test_kto_trains_on_the_replies_that_the_command_rates(taught, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("/good\nHello\n/good\n/clear\nWeather?\n/bad\n"))
    assert main(["chat", "taught", "--like-data", "--temperature", "0"]) == 0
    good, bad = (row.content for row in read_rows("ratings", SourceConfig()))
    assert (good["label"], good["prompt"][-1]["content"]) == (True, "Hello")
    assert (bad["label"], bad["tools"], len(bad["completion"][0]["tool_calls"])) == (False, TOOLS, 1)
    run = train(model=taught.config.model, data="ratings", objective="kto", steps=2, lr=1e-3, val_fraction=0)
    assert run.metrics()[-1]["chosen_reward"] > 0 > run.metrics()[-1]["rejected_reward"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["taught@7"], "has no checkpoint '7'"),
        (["./nowhere"], "./nowhere"),
        (["tought"], "is not a run"),
        (["taught", "--temperature", "-1"], "--temperature"),
        (["taught", "--tools", "absent.json"], "absent.json"),
        (["taught", "--prompt", " "], "is empty"),
    ],
)
def test_bad_input_gets_one_message(taught, hub, capsys, words, message):
    assert main(["chat", "--prompt", "Hi", *words]) == 2
    assert message in capsys.readouterr().err


def test_a_terminal_is_not_sent_escape_sequences():
    assert printable("a\x1b]0;title\x07\tb\r\n") == "a\\x1b]0;title\\x07\tb\n"
