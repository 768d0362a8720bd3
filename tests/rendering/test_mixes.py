"""Mixes, and the rows whose tokens depend on more than their messages."""

import json
from pathlib import Path

import pytest
import trl

from tests.reading.agent_logs import pi
from tests.reading.helpers import Read, assistant, call, chat, jsonl, user, write
from workbench.cli import data_text
from workbench.config import mix
from workbench.config.data import DataConfig
from workbench.data.inspection.report import inspect
from workbench.data.inspection.row_view import show
from workbench.data.prepare import assemble, prepare
from workbench.data.quality import cleaning
from workbench.errors import InputError

CASES = Path(__file__).parents[1] / "reading" / "cases" / "data"
MAPPING = ("prompt=Frage", "response=Antwort")


@pytest.fixture
def sources(tmp_path):
    files = {
        "de.csv": "Frage,Antwort\n" + "".join(f"Wie {n}?,So {n}\n" for n in range(4)),
        "fr.csv": "Demande,Retour\n" + "".join(f"Quoi {n}?,Rien {n}\n" for n in range(4)),
        "en.csv": "question,answer\n" + "".join(f"What {n}?,That {n}\n" for n in range(4)),
    }
    return [str(write(tmp_path, name, content)) for name, content in files.items()]


def answers(prepared):
    return sorted(prepared.row(example).content["messages"][-1]["content"] for example in prepared.train)


def test_each_source_has_its_own_columns(model, sources):
    french = ("fr.csv:columns=prompt=Demande", "fr.csv:columns=response=Retour", "gone.csv:split=test")
    prepared = prepare(DataConfig(model=model, data=sources, columns=MAPPING, source_options=french, val_fraction=0))
    assert answers(prepared) == [f"{word} {n}" for word in ("Rien", "So", "That") for n in range(4)]
    assert any("'gone.csv' is not among the sources" in notice for notice in prepared.notices)
    with pytest.raises(InputError, match="is not SOURCE:OPTION=VALUE"):
        DataConfig(source_options=("fr.csv:tools_file=a",))


def test_a_source_that_gives_nothing_blocks_the_run_and_the_import(model, sources):
    config = DataConfig(model=model, data=sources, columns=MAPPING, skip_bad_rows=True)
    for use in (prepare, lambda config: cleaning.keep(config, "partial")):
        with pytest.raises(InputError, match=r"fr\.csv: none of its rows can be used.*'Demande', 'Retour'"):
            use(config)


def test_a_kept_mix_keeps_its_weights(model, sources):
    config = DataConfig(model=model, data=sources[::2], columns=MAPPING, data_weights=(3, 0.5), val_fraction=0)
    name, _ = cleaning.keep(config, "weighted")
    kept = config.replace(data=(name,), columns=(), data_weights=())
    for prepared in (prepare(config), prepare(kept)):
        assert [answer.split()[0] for answer in answers(prepared)] == ["So"] * 12 + ["That"] * 2
    assert len(prepare(kept.replace(data_weights=(2,))).train) == 28


def test_options_stay_with_their_source_when_others_are_chosen():
    defaults = DataConfig().to_dict()
    alone = defaults | {"data": ["de.csv"], "columns": MAPPING, "skip_bad_rows": True}
    mixed = alone | {"data": ["de.csv", "en.csv"]} | mix.rechosen(alone, ["de.csv", "en.csv"], defaults)
    config = DataConfig(**mixed)
    assert (config.for_source("de.csv").columns, config.for_source("en.csv").columns) == (MAPPING, ())
    assert not config.skip_bad_rows
    assert mix.rechosen(mixed, ["en.csv"], defaults)["source_options"] == []


def test_an_accounts_name_is_redacted_in_rows_before_and_after_its_home_path(tmp_path):
    rows = [chat("Who owns it?", "okonkwo does."), chat("Where?", "/home/okonkwo/a"), chat("By?", "Okonkwo.")]
    problems = []
    config = DataConfig(data=(str(write(tmp_path, "a.jsonl", jsonl(*rows))),), redact=True)
    assert "konkwo" not in repr([row.content for row in cleaning.clean_rows(config, "train", problems.append)])
    assert [(problem.count, problem.unit) for problem in problems] == [(3, "secrets")]


def shown_text(model, path, **options):
    return "".join(show(DataConfig(model=model, data=(str(path),), **options))["sequences"][0]["texts"])


def test_a_text_that_ends_in_the_end_token_gets_no_second(model):
    assert shown_text(model, CASES / "prerendered_text.jsonl").endswith("Hello.<|im_end|>")


def test_a_rows_template_variables_reach_the_template(model):
    template = str(Path(trl.__file__).parent / "chat_templates" / "gptoss.jinja")
    assert "Reasoning: high" in shown_text(model, CASES / "trl_template_kwargs.jsonl", chat_template=template)
    assert "Reasoning: medium" in shown_text(model, CASES / "text_label.csv", chat_template=template)


def test_a_call_that_does_not_fit_is_not_trained_as_a_stump(model, tmp_path):
    writing = assistant("", tool_calls=[call("write", "c", text=json.dumps(list(range(600))))])
    messages = [user("Go"), writing, {"role": "tool", "content": "ok"}, assistant("Done.")]
    path = write(tmp_path, "a.jsonl", jsonl({"messages": messages}))
    prepared = assemble(DataConfig(model=model, data=(str(path),), max_length=400))
    (example,) = prepared.train
    trained = [sequence.tokens[sequence.trained] for sequence in example.sequences]
    assert list(map(prepared.renderer.decode, trained)) == ["Done.<|im_end|>"]
    assert prepared.cache.summary["problem_counts"]["reply too long"] == 1


def test_a_row_that_opens_with_a_reply_is_reported_without_a_model(tmp_path):
    path = write(tmp_path, "a.jsonl", jsonl({"messages": [assistant("Hello"), *chat("Hi", "Yes")["messages"]]}))
    assert cleaning.opening_reply(Read(path).rows[0]).kind == "reply without a prompt"


def test_counts_say_what_they_count_before_and_after_cleaning(model, tmp_path):
    calling = {
        "messages": [user("Go"), assistant("", tool_calls=[call("ls")]), user("Mail ada@lovelace.org"), assistant("No")]
    }
    rows = [calling, calling, *(chat(f"Number {n}?", "Yes") for n in range(9))]
    aborted = [
        pi(
            str(n),
            str(n - 1) if n else None,
            "assistant" if n % 2 else "user",
            f"t{n}",
            stopReason="aborted" if n < 7 else "stop",
        )
        for n in range(8)
    ]
    data = [str(write(tmp_path, "a.jsonl", jsonl(*rows))), str(write(tmp_path, "log.jsonl", jsonl(*aborted)))]
    report = inspect(DataConfig(model=model, data=data, dedupe="exact", redact=True))
    assert [report[key] for key in ("rows", "rows_kept", "duplicates_removed", "secrets_redacted")] == [12, 11, 1, 2]
    assert report["balance"]["replies"] == {"with_call": 1, "without_call": 11, "untrained": 3}
    assert (report["balance"]["tools"], report["balance"]["labels"]) == ({"ls": 1}, {})
    (held,) = report["held_out"]["rows"]
    assert show(DataConfig(model=model, data=data), held["row"])["where"] == held["where"]
    text = data_text.report(report)
    assert "Aborted replies, kept untrained (3 replies)" in text
    assert "2 redacted; after that, none found; a scan can miss some" in text


def test_the_balance_of_labels(model):
    def labels(name):
        return inspect(DataConfig(model=model, data=(str(CASES / name),)))["balance"]["labels"]

    assert labels("kto_label.jsonl") == {"false": 2, "true": 1}
    assert sum(labels("triage.jsonl").values()) == 20
    assert labels("prompt_ideal.csv") == {}
