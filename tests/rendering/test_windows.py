import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.rendering.helpers import TOOLS, call, chat, renderer_for, reply, result, system, trained_texts, user
from workbench.config.data import DataConfig
from workbench.data.render import jinja
from workbench.data.rows import Row
from workbench.data.tokenization.row_tokenizer import RowTokenizer
from workbench.errors import InputError

RENDERERS = {name: renderer_for(name) for name in ("qwen2_5", "qwen3", "smollm2", "gemma3")}


def tokenized(content, limit, template="qwen2_5", **settings):
    return RowTokenizer(RENDERERS[template], DataConfig(**settings), "supervised", limit).tokenize(
        [Row(content, "log")]
    )[0]


def log(result_lengths):
    """A turn for each length: a call with a result that long, or for 0 an answer and a new request."""
    messages = [system("RULES"), user("TASK")]
    for number, length in enumerate(result_lengths):
        if length:
            messages += [call(f"R{number}R", reasoning_content="hmm"), result(f"F{number}F{'x' * length}E{number}E")]
        else:
            messages += [reply(f"R{number}R"), user(f"U{number}U")]
    return chat(*messages, tools=TOOLS)


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([0, 0, 20, 300, 9000]), min_size=2, max_size=14),
    st.sampled_from([1100, 1500, 3000]),
    st.sampled_from(list(RENDERERS)),
)
def test_windows_fit_keep_the_task_and_train_each_reply_once(lengths, limit, template):
    renderer = RENDERERS[template]
    sequences = [one for example in tokenized(log(lengths), limit, template).examples for one in example]
    trained = [re.search(r"R(\d+)R", text)[1] for text in trained_texts(renderer, sequences)]
    assert trained == [str(number) for number in range(len(lengths))]
    for sequence in sequences:
        text = renderer.decode(sequence.tokens)
        assert len(sequence) <= limit and "RULES" in text and "TASK" in text
        assert sequence.tokens[sequence.trained][-1] in renderer.stop_tokens
        assert all(f"R{number}R" in text for number in re.findall(r"F(\d+)F", text))


def test_a_window_starts_with_the_latest_request_and_the_turn_before_it():
    made = tokenized(log([0, *[300] * 12]), 2200)
    before, last = (RENDERERS["qwen2_5"].decode(example[-1].tokens) for example in made.examples[-2:])
    recap = re.findall(r"R\d+R", before)[-1]
    assert "U0U" in last and re.findall(r"R\d+R", last)[0] == recap
    assert recap not in "".join(trained_texts(RENDERERS["qwen2_5"], made.examples[-1]))


def test_a_huge_result_keeps_both_ends_and_the_cut_is_reported():
    made = tokenized(log([50_000, 0]), 4000)
    assert re.search(
        r"F0Fx+\n\[\.\.\. \d+ characters left out \.\.\.]\nx+E0E",
        RENDERERS["qwen2_5"].decode(made.examples[-1][-1].tokens),
    )
    assert "tool messages shortened in the middle: 1" in made.problems[0].what and not made.problems[0].bad


def test_a_system_prompt_and_tools_longer_than_the_limit_give_way_to_the_replies():
    content = log([20, 0])
    content["messages"][0] = system("RULES" + "y" * 5000)
    content["tools"] = [*TOOLS, {"type": "function", "function": {"name": "other", "description": "z" * 5000}}]
    with pytest.raises(InputError, match="Give 10752 or more"):
        tokenized(content, 1200)
    made = tokenized(content, 1200, shorten_preamble=True)
    assert len(trained_texts(RENDERERS["qwen2_5"], [one for example in made.examples for one in example])) == 2
    assert "system messages shortened" in made.problems[0].what and "only the tools" in made.problems[0].what


def test_a_reply_longer_than_the_limit_is_cut_and_gets_no_end_token():
    made = tokenized(chat(user("Q"), reply("a" * 900)), 400)
    assert len(made.examples[0][0]) == 400 and trained_texts(RENDERERS["qwen2_5"], made.examples[0])[0].endswith("a")
    assert [problem.kind for problem in made.problems] == ["reply cut short"]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_the_text_rendered_grows_in_step_with_the_log(template, monkeypatch):
    sizes, render = [], jinja.render
    monkeypatch.setattr(jinja, "render", lambda *given: (text := render(*given), sizes.append(len(text)))[0])

    def work(turns):
        sizes.clear()
        tokenized(log([100, 100, 0] * turns), 3000, template)
        return sum(sizes)

    work(1)
    assert work(100) < 13 * work(10)


def test_a_long_text_becomes_documents_that_predict_each_token_once():
    text = "".join(f"Line {number} of the text.\n" for number in range(200))
    pieces = [example[0] for example in tokenized({"text": text}, 256).examples]
    renderer = RENDERERS["qwen2_5"]
    assert max(map(len, pieces)) <= 256 and all(renderer.decode(one.tokens).endswith("\n") for one in pieces[:-1])
    assert renderer.decode(np.concatenate([one.tokens[one.trained] for one in pieces])) == text[1:] + "</s>"


def test_windows_of_one_turn_never_render_the_rest_of_the_log(monkeypatch):
    renderer, rendered = RENDERERS["qwen2_5"], []
    lay_out = renderer.lay_out
    monkeypatch.setattr(
        renderer, "lay_out", lambda messages, *rest: rendered.append(messages) or lay_out(messages, *rest)
    )
    assert len(tokenized(log([9000] * 60), 1100).examples) == 60
    assert max(map(len, rendered)) < 16
