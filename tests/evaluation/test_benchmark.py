import json

import pytest
import yaml
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

from tests.taught import GREETING, write_rows
from workbench.cli import main
from workbench.config.chat import LoadSettings
from workbench.config.data import DataConfig
from workbench.config.evaluation import EvalConfig
from workbench.evaluation.harness_model import HarnessModel
from workbench.evaluation.measure import Measurer
from workbench.inference.model import Model
from workbench.inference.source import find_source
from workbench.progress import ignore

QUESTIONS = [{"question": f"{n}+{n}?", "choices": ["It is 7", GREETING, str(2 * n)], "right": n % 3} for n in range(6)]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "right"},
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[2]}}",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
    "prose": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{question * 3}}"},
}


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    data = {"data_files": {"test": str(write_rows(tmp_path / "questions.jsonl", QUESTIONS))}}
    common = {
        "dataset_path": "json",
        "dataset_kwargs": data,
        "test_split": "test",
        "doc_to_text": "Q: {{question}}\nA:",
    }
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, **common, **task}))
    return [str(tmp_path / f"{name}.yaml") for name in TASKS]


def harness(model, tasks, **more):
    manager = TaskManager(include_defaults=False)
    return simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0, **more)


def responses(results, task):
    return [response[0] for sample in results["samples"][task] for response in sample["resps"]]


def test_each_request_gets_what_the_harnesss_own_backend_gives(taught, tasks, engine_name):
    arguments = {"pretrained": taught.config.model, "peft": str(taught.result()), "dtype": "float32"}
    theirs = harness("hf", tasks, model_args=arguments, device="cpu")
    model = Model(find_source(taught), LoadSettings(engine=engine_name, dtype="float32"))
    ours = harness(HarnessModel(Measurer(model, False, EvalConfig(), DataConfig(), ignore)), tasks)
    assert responses(ours, "writing") == responses(theirs, "writing") and any(responses(ours, "writing"))
    assert responses(ours, "prose") == pytest.approx(responses(theirs, "prose"), rel=1e-4)
    assert responses(ours, "choice") == [pytest.approx(pair, rel=1e-4) for pair in responses(theirs, "choice")]


def test_the_command_compares_base_and_tuned_without_other_data(taught, tasks, capsys):
    capsys.readouterr()
    flags = [word for task in tasks for word in ("--benchmark", task)]
    assert main(["eval", "taught", "--json", "--dtype", "float32", *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    base = harness("hf", tasks, model_args={"pretrained": taught.config.model, "dtype": "float32"}, device="cpu")
    for task, metric in (("choice", "acc"), ("writing", "exact_match"), ("prose", "bits_per_byte")):
        assert result["base"][f"{task}/{metric}"] == pytest.approx(base["results"][task][f"{metric},none"], rel=1e-4)
    assert result["tuned"]["prose/bits_per_byte"] != pytest.approx(result["base"]["prose/bits_per_byte"], rel=0.01)
    assert result["difference"]["choice/acc"]["count"] == 6 and result["difference"]["choice/acc"]["interval"]
    assert main(["eval", "taught", "--last"]) == 0 and "choice/acc" in capsys.readouterr().out


def test_a_missing_or_broken_task_is_named(taught, tmp_path, capsys):
    (tmp_path / "broken.yaml").write_text("task: [")
    for name in ("missing.yaml", "broken.yaml"):
        assert main(["eval", "taught", "--benchmark", str(tmp_path / name)]) == 2
        assert name in capsys.readouterr().err
