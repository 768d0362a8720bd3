import json
import re

import pytest

from tests.taught import exchange, write_rows
from workbench.cli import main
from workbench.data.sources import library
from workbench.synthesis.questions import is_supported

MANUAL = """# Kettle

## Use

The kettle holds 2 litres of water. The lid of the kettle is green.

## Care

The filter is rinsed every 9 days. The cord of the kettle is rather short. Enjoy!
"""
FACTS = {
    "litres": ("How much water does the kettle hold?", "2 litres"),
    "lid": ("What colour is the lid of the kettle?", "It is green."),
    "filter": ("How often is the filter rinsed?", "every 10 days"),
    "cord": ("Is the cord of the kettle short?", "short"),
}


def quiz(prompt):
    last = prompt.splitlines()[-1]
    if last.startswith("Sentence:"):
        return next({"question": asked, "answer": answer} for word, (asked, answer) in FACTS.items() if word in last)
    question = last.removeprefix("Question: ")
    by_style = {"other words": f"Please: {question}", "word order": question.upper(), "friend": "Nice weather today?"}
    return {"question": next((text for style, text in by_style.items() if style in prompt), f"Say: {question}")}


@pytest.fixture
def generate(stand_in, capsys):
    def generate(source, *more, status=0):
        capsys.readouterr()
        assert main(["data", "generate", str(source), "--teacher", stand_in.address, "--json", *more]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return generate


def kept(name, part="train"):
    return [json.loads(line) for line in (library.find(name).path / f"{part}.jsonl").read_text().splitlines()]


def said(rows):
    return [[message["content"] for message in row["messages"]] for row in rows]


def test_questions_from_a_document(stand_in, generate, tmp_path, capsys):
    (manual := tmp_path / "kettle.md").write_text(MANUAL)
    expected = generate(manual, "--dry-run")
    assert (expected["job"], expected["requests"], stand_in.requests) == ("Writing questions", 20, [])
    stand_in.reply = quiz
    outcome = generate(manual, "--name", "kettle")
    assert outcome["dropped"] == {
        "the passage doesn't support the answer": 1,
        "the question holds its answer": 1,
        "it repeats another row": 2,
        "a paraphrase strays from its question": 2,
    }
    train, held_out = kept("kettle"), kept("kettle", "validation")
    assert [answer for _, answer in said(train)] == ["2 litres"] * 2 + ["It is green."] * 2
    assert [answer for _, answer in said(held_out)] == ["2 litres", "It is green."]
    assert not {question for question, _ in said(train)} & {question for question, _ in said(held_out)}
    about = train[0]["metadata"]
    assert (about["file"], about["headings"], about["teacher"]) == ("kettle.md", ["Kettle", "Use"], "stand-in")
    assert "2 litres" in about["passage"] and "filter" not in about["passage"]
    assert library.find("kettle").origin == "model-written by stand-in"
    assert main(["data", "convert", "kettle"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[0])["metadata"] == about | {"model_written": True}

    asked = len(stand_in.requests)
    assert "exists" in generate(manual, "--name", "kettle", "--seed", "1", status=2)
    assert len(stand_in.requests) == asked


def test_a_pdfs_rows_know_their_page(stand_in, generate):
    stand_in.reply = lambda prompt: {"question": f"{len(stand_in.requests)}?", "answer": prompt.split(": ")[-1]}
    name = generate("robot-manual", "--paraphrases", "0", "--teacher-requests", "1")["name"]
    rows = kept(name)
    assert (name, len(rows)) == ("robot-manual-questions", 65)
    assert [row["metadata"]["page"] for row in (rows[0], rows[-1])] == [1, 2]


@pytest.mark.parametrize(
    ("answer", "supported"),
    [
        ("1.5 litres", True),
        ("The kettle holds 1.5 litres.", True),
        ("15 litres", False),
        ("It does not hold water.", False),
        ("as much as a bucket", False),
    ],
)
def test_an_answer_must_stand_in_its_sentence(answer, supported):
    assert is_supported(answer, "The kettle holds 1.5 litres of water.", "How much does it hold?") == supported


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("prompts.csv", "id,question\n1,Hi\n2,Hi\n3,Why?\n", []),
        ("prompts.jsonl", '{"prompt": "Hi"}\n{"messages": [{"role": "user", "content": "Why?"}]}', []),
        ("prompts.txt", "Hi\n\nWhy?\n", ["--task", "answers"]),
    ],
)
def test_answers_to_prompts(generate, tmp_path, name, content, flags):
    (tmp_path / name).write_text(content)
    assert said(kept(generate(tmp_path / name, *flags)["name"])) == [["Hi", "HI"], ["Why?", "WHY?"]]


def test_a_prompts_template_variables_are_sent_and_kept(stand_in, generate, tmp_path):
    variables = {"chat_template_kwargs": {"enable_thinking": False}}
    name = generate(write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Hi"} | variables]))["name"]
    assert variables.items() <= stand_in.requests[0].items() and variables.items() <= kept(name)[0].items()


def test_more_rows_like_a_few(stand_in, generate, tmp_path):
    system = {"role": "system", "content": "Shout."}
    rows = [{"messages": [system, *exchange(text, f"{text.upper()}, as it were!")["messages"]]} for text in ("a", "b")]
    new = iter(["one", "A", "One!", "two"])
    stand_in.reply = lambda text: {"message": next(new)} if "Message: a" in text else text.upper()
    outcome = generate(write_rows(tmp_path / "few.jsonl", rows), "--limit", "4", "--teacher-requests", "1")
    assert said(kept(outcome["name"])) == [["Shout.", "one", "ONE"], ["Shout.", "two", "TWO"]]
    assert outcome["dropped"] == {"it repeats another row": 2}
    assert len(stand_in.requests[-1]["messages"]) == 6  # the examples show the style


def test_a_classifiers_new_rows_take_the_label_of_their_examples(stand_in, generate, tmp_path):
    (tmp_path / "few.csv").write_text("text,label\ncat,pet\ndog,pet\noak,tree\nelm,tree\n")
    stand_in.reply = lambda text: {"message": " and ".join(sorted(re.findall(r"Message: (\w+)", text)))}
    rows = kept(generate(tmp_path / "few.csv", "--limit", "2")["name"])
    assert said(rows) == [["cat and dog", "pet"], ["elm and oak", "tree"]]


def test_prompts_can_be_edited_and_no_usable_row_is_no_dataset(stand_in, generate, tmp_path):
    (prompts := tmp_path / "prompts.yaml").write_text("question: Frage zu $sentence für $5")
    message = generate("robot-manual", "--prompts", str(prompts), "--limit", "1", "--name", "none", status=1)
    assert "not in the form" in message and not library.find("none")
    assert re.fullmatch(r"Frage zu .*\. für \$5", stand_in.requests[0]["messages"][0]["content"])
    prompts.write_text("question: Ask something.")
    assert "lacks $sentence" in generate("robot-manual", "--prompts", str(prompts), status=2)
