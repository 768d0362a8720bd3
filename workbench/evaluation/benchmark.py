"""Standard tasks through lm-evaluation-harness, which is an optional extra. They show what a model has forgotten."""

import difflib
import importlib.util
import logging
import math
import numbers
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.config.evaluation import EvalConfig
from workbench.errors import Failure, InputError
from workbench.evaluation.measure import Measurer
from workbench.evaluation.result import Measurement, Metric
from workbench.evaluation.statistics import mean_difference_interval
from workbench.terminal import printing_aside


class Score(NamedTuple):
    """One metric of one task, for one model."""

    value: float
    rises: bool  # more is better
    questions: int
    by_question: list[float]  # where the value is their mean; otherwise empty


class Benchmarks:
    """Loads the tasks at once, so that a wrong name or missing data shows before a model is loaded."""

    def __init__(self, config: EvalConfig) -> None:
        self._config = config
        if config.benchmark:
            self._manager, self._tasks = _load(config.benchmark)

    def score(self, measurer: Measurer) -> dict[str, Score]:
        """By names such as "gsm8k/exact_match,strict-match"."""
        if not self._config.benchmark:
            return {}
        from lm_eval import simple_evaluate

        from workbench.evaluation.harness_model import HarnessModel

        try:
            with printing_aside():
                results = simple_evaluate(
                    HarnessModel(measurer),
                    tasks=self._tasks,
                    task_manager=self._manager,
                    num_fewshot=self._config.benchmark_shots,
                    limit=self._config.limit,
                    bootstrap_iters=0,  # ours is paired
                    torch_random_seed=None,
                )
        except (ValueError, KeyError, NotImplementedError) as error:
            raise Failure(f"The benchmark can't be run: {error}") from error
        return _scores(results)


def compare_scores(base: dict[str, Score], tuned: dict[str, Score]) -> dict[str, tuple[Metric, Measurement]]:
    compared = {}
    for name, after in tuned.items():
        if before := base.get(name):
            paired = before.by_question and after.by_question
            interval = mean_difference_interval(before.by_question, after.by_question) if paired else None
            is_share = after.rises and name.partition("/")[2].startswith(("acc", "exact_match"))
            measurement = Measurement(before.value, after.value, interval, after.questions)
            compared[name] = Metric(name, is_share, rises=after.rises), measurement
    return compared


def _load(names: tuple[str, ...]) -> tuple[Any, list[Any]]:
    if not importlib.util.find_spec("lm_eval"):
        fix = "In the project's folder, run: .venv/bin/pip install -c constraints.txt -e '.[benchmark]'"
        raise InputError("--benchmark", "needs lm-evaluation-harness, which is not installed", fix)
    from lm_eval.tasks import TaskManager

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    files = {name: Path(name).expanduser() for name in names if name.endswith((".yaml", ".yml"))}
    manager = TaskManager(include_defaults=len(files) < len(names))  # the index of all tasks takes seconds
    tasks: list[Any] = []
    for name in dict.fromkeys(names):
        if not (files[name].is_file() if name in files else name in manager.all_tasks):
            close = difflib.get_close_matches(name, manager.all_tasks, n=1)
            fix = f"Did you mean {close[0]}?" if close else "Give a name such as arc_easy, or a task's YAML file."
            raise InputError("--benchmark", f"{name!r} is not a task or a task's file", fix)
        try:
            with printing_aside():
                loaded = manager.load([str(files.get(name, name))])
        except Exception as error:  # from YAML, the task's own code, `datasets` or the network
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            raise InputError(name, f"can't be loaded ({cause})", "Check the task, and access to its data.") from None
        tasks += [loaded["groups"][name]] if name in loaded["groups"] else loaded["tasks"].values()
    return manager, tasks


def _scores(results: dict[str, Any]) -> dict[str, Score]:
    """A group such as MMLU stands for its tasks, if it has scores of its own."""
    scores, members = {}, results.get("group_subtasks", {})
    scored_groups = [group for group in results.get("groups", {}) if members.get(group)]
    covered = {task for group in scored_groups for task in _descendants(group, members)}
    for task, values in results["results"].items():
        for key, value in values.items():
            metric, comma, answer_filter = key.partition(",")
            if task in covered or not comma or metric.endswith("_stderr") or not _is_number(value):
                continue
            samples = [
                sample.get(metric)
                for leaf in [task, *_descendants(task, members)]
                for sample in results["samples"].get(leaf, ())
                if sample["filter"] == answer_filter
            ]
            is_mean = samples and all(map(_is_number, samples)) and math.isclose(np.mean(samples), value, abs_tol=1e-6)
            rises = results["higher_is_better"].get(task, {}).get(metric) is not False
            name = f"{task}/{key.removesuffix(',none')}"
            scores[name] = Score(float(value), rises, len(samples), list(map(float, samples)) if is_mean else [])
    return scores


def _descendants(group: str, members: dict[str, list[str]]) -> list[str]:
    return [task for member in members.get(group, ()) for task in [member, *_descendants(member, members)]]


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)
