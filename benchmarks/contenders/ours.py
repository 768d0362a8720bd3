"""Fine-tune Workbench, through the loop that `workbench train` uses."""

import importlib
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from benchmarks import shapes
from benchmarks.case import ALPHA, GENERATIONS, LR, RANK, Case, Clock
from benchmarks.workloads import prompt_of
from workbench.config.train import TrainConfig
from workbench.data.examples import Example
from workbench.data.rows import Row
from workbench.engines import load_engine
from workbench.engines.protocol import Sampling
from workbench.machine import process_peak_memory
from workbench.training.loop import Metrics, Trainer


def import_libraries(engine: str) -> None:
    importlib.import_module(f"workbench.engines.{engine}.engine")
    if engine == "torch":
        importlib.import_module("transformers.models.qwen2.modeling_qwen2")


def run(case: Case, steps: list[list[Example]], settings: dict[str, Any], clock: Clock) -> int:
    values: dict[str, Any] = {
        "model": shapes.model(case.model),
        "engine": case.engine,
        "rank": RANK,
        "alpha": ALPHA,
        "lr": LR,
    }
    values |= {"schedule": "constant", "warmup_steps": 0, "steps": len(steps), "batch_size": case.batch_size}
    longest = max(len(sequence) for step in steps for example in step for sequence in example.sequences)
    data: Any = None
    if case.task in ("grpo", "generate"):
        prompts = [[example.sequences[0].truncated(len(prompt_of(example))) for example in step] for step in steps]
        steps = [[Example((prompt,)) for prompt in step] for step in prompts]
        longest += case.new_tokens
    if case.task == "grpo":
        values |= {"reward": "length:1", "generations": GENERATIONS, "max_new_tokens": case.new_tokens}
        data = _numbers_for_text(steps[0])
    values |= {"objective": "sft" if case.task == "generate" else case.task, "max_length": longest}
    config = TrainConfig.from_dict(values | settings)
    engine = load_engine(config, longest=longest)
    clock.notes |= {"dtype": engine.config.dtype, "packing": engine.config.packing, "peaks": [], "process_peaks": []}
    clock.notes["computed_tokens"] = []

    if case.task == "generate":
        clock.start()
        for step in prompts:
            list(engine.sample(step, Sampling(case.new_tokens)))
            clock.tick()
        return engine.peak_memory()

    class OnGivenSteps(Trainer):
        def examples(self, step: int) -> list[Example]:
            return steps[(step - 1) % len(steps)]  # the loop reads one step ahead

    def record(_: Trainer, metrics: Metrics) -> None:
        clock.tick(metrics["loss"])
        clock.notes["computed_tokens"].append(metrics["computed_tokens"])
        clock.notes["peaks"].append(metrics["peak_memory"])
        clock.notes["process_peaks"].append(process_peak_memory())
        if metrics.get("equal_groups"):
            raise RuntimeError("a group with equal rewards was skipped, which the peer doesn't do")

    trainer = OnGivenSteps(config, engine, steps[0], data=data)
    clock.start()
    trainer.fit([record])
    trainer.state()  # a run's peak includes the copy that a checkpoint makes
    return engine.peak_memory()


def _numbers_for_text(examples: Sequence[Example]) -> SimpleNamespace:
    """Random weights have no tokenizer. Replies are their token ids written out, and never stop early."""
    renderer = SimpleNamespace(stop_tokens=(), decode_reply=lambda prompt, tokens: " ".join(map(str, tokens)))
    row = Row({"prompt": [{"role": "user", "content": ""}]}, "benchmark")
    return SimpleNamespace(train=examples, validation=(), renderer=renderer, row=lambda example: row)
