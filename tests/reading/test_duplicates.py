import random
from pathlib import Path

from tests.reading.helpers import Read, assistant, call, chat, user
from workbench.data.quality.duplicates import Duplicate, Finder


def test_exact_duplicates_may_differ_in_call_ids_only():
    def row(identifier, city):
        return {"messages": [user("Go"), assistant("", tool_calls=[call("f", identifier, city=city)])]}

    finder = Finder()
    found = [finder.add(item) for item in (row("1", "Oslo"), row("2", "Rio de Janeiro"), row("3", "Oslo"))]
    assert found == [None, None, Duplicate(0, exact=True)]


def test_letter_case_spacing_and_the_system_prompt_make_only_a_near_difference():
    system = {"role": "system", "content": " ".join(map(str, range(2000)))}
    finder = Finder()
    assert finder.add({"messages": [system, user("Who are you?"), assistant("A model.")]}) is None
    assert finder.add({"messages": [system, user("What is 2 + 2?"), assistant("Four.")]}) is None
    assert finder.add(chat("who are  you", "a model")) == Duplicate(0, exact=False)


def test_small_edits_are_found_among_many_rows_and_large_ones_are_not():
    chance = random.Random(0)
    texts = [[f"{chance.getrandbits(24):x}" for _ in range(100)] for _ in range(1500)]
    finder = Finder()
    assert not any(finder.add({"text": " ".join(words)}) for words in texts)
    edited = [finder.add({"text": " ".join([*words[:50], "changed", *words[51:]])}) for words in texts[:200]]
    assert sum(found == Duplicate(number, exact=False) for number, found in enumerate(edited)) >= 196
    assert not any(finder.add({"text": " ".join(words[:60])}) for words in texts[200:400])


def test_the_known_duplicates_of_a_public_set(shared_data):
    finder = Finder()
    found = [finder.add(content) for content in Read(shared_data / "glaive_toolcall_en.json").good]
    assert sum(item.exact for item in found if item) == 35


def test_an_instruction_that_rows_share_does_not_make_them_duplicates():
    rows, finder = Read(Path(__file__).parent / "cases" / "data" / "triage.jsonl").good, Finder()
    assert [finder.add(row) for row in rows] == [None] * 20
    question, answer = (message["content"] for message in rows[10]["messages"])
    assert finder.add(chat(question.upper() + "!", answer)) == Duplicate(10, exact=False)
    as_texts = [{"text": "\n".join(message["content"] for message in row["messages"])} for row in rows]
    assert not any(map(Finder().add, as_texts))


def test_rows_with_different_answers_are_never_duplicates():
    question = "What is the result of the long calculation that we have been talking about all of this afternoon?"
    reply = {"prompt": [user(question)], "completion": [assistant("15")]}
    rows = [chat(question, answer) for answer in ("15", "1.5", "-15")]
    rows += [
        reply | {"label": True},
        reply | {"label": False},
        *({"prompt": [user(question)], "answer": n} for n in (1, 2)),
    ]
    finder = Finder()
    assert not any(map(finder.add, rows))
    assert finder.add(chat(question.replace("long", "lengthy"), "15")) == Duplicate(0, exact=False)
