"""Fine-tune Workbench in `benchmarks.agents`, with a stand-in for the renderer, as random weights have no tokenizer."""

import functools
import json
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks import agent_workload, shapes
from benchmarks.agent_workload import CALL, TURNS, token_ids, words
from benchmarks.case import ALPHA, GENERATIONS, LR, RANK, Case, Clock
from benchmarks.contenders.ours import import_libraries as import_libraries
from workbench.config.train import TrainConfig
from workbench.data.examples import Example, TokenSequence
from workbench.data.rows import Row
from workbench.engines import load_engine
from workbench.training.loop import Trainer, make_objective
from workbench.training.schedule import resolve


class _Renderer:
    """Replies never stop early, and each is a call."""

    stop_tokens = ()
    _tokens = staticmethod(functools.cache(lambda text: np.array(token_ids(text))))  # as ours remembers each turn

    def decode_reply(self, prompt: Any, tokens: Sequence[int]) -> str:
        return f"{words(tokens)}<tool_call>{json.dumps(CALL['function'])}</tool_call>"

    def prompt_sequence(self, messages: list[dict[str, Any]], tools: Any) -> TokenSequence:
        return TokenSequence.prompt(np.concatenate([self._tokens(message["content"]) for message in messages]))


def run(case: Case, steps: list[list[Example]], settings: dict[str, Any], clock: Clock) -> int:
    given = [example for step in steps for example in step]
    values: dict[str, Any] = {"model": shapes.model(case.model), "engine": case.engine, "objective": case.task}
    values |= {"rank": RANK, "alpha": ALPHA, "lr": LR, "schedule": "constant", "warmup_steps": 0}
    values |= {"steps": len(steps), "batch_size": case.batch_size}
    rows: list[dict[str, Any]]
    sequences: Sequence[TokenSequence]
    if case.task == "kto":
        sequences, labels = zip(*agent_workload.labelled(given), strict=True)
        rows, longest = [{"label": label} for label in labels], 2 * max(map(len, sequences))
    else:
        sequences = [example.sequences[0] for example in given]
        rows = [agent_workload.task(case, example) for example in given]
        longest = agent_workload.preamble_tokens(case) + len(sequences[0]) + 2 * TURNS * case.new_tokens
        values |= {"environment": f"{agent_workload.__file__}:Looking", "max_turns": TURNS}
        values |= {"generations": GENERATIONS, "max_new_tokens": case.new_tokens}
    examples = [Example((sequence,), row) for row, sequence in enumerate(sequences)]
    data: Any = SimpleNamespace(train=examples, validation=(), renderer=_Renderer())
    data.row = lambda example: Row(rows[example.row], "benchmark")

    config = TrainConfig.from_dict(values | {"max_length": longest} | settings)
    objective = make_objective(resolve(config, len(examples)), data)
    trainer = Trainer(config, load_engine(config, longest=longest), examples, data=data, objective=objective)
    clock.notes["metrics"] = []
    clock.start()
    for start in range(0, len(examples), case.batch_size):
        clock.notes["metrics"].append(metrics := trainer.train_step(examples[start : start + case.batch_size]))
        clock.tick(metrics["loss"])
        if case.task == "grpo":
            agent_workload.check_step(case, given[0], metrics["tokens"], metrics["trained_tokens"])
            if metrics["tool_errors"] or metrics["equal_groups"]:
                raise RuntimeError("a tool failed, or a group was not computed")
    return trainer.engine.peak_memory()
