"""The examples of the benchmarks: public data, rendered with Qwen2.5's template and tokenized once."""

import importlib.util
from pathlib import Path

import numpy as np

from workbench.data.examples import Example, TokenSequence
from workbench.errors import InputError

FILES = {
    "chat": "gsm8k_train.jsonl",
    "tools": "openai_tools_stock.jsonl",
    "agent": "openai_tools_retail.jsonl",
    "preference": "preference_openai.jsonl",
    "logs": "traces",
}
# Logs lack the system prompt and tools that an agent really sends. These put so many shared, untrained tokens before
# the last so many of each long sequence of the logs.
PREAMBLES = {"preamble": (20_000, 4096), "short-preamble": (768, 128)}


def tokenize(name: str, data: Path, folder: Path) -> None:
    """Store a workload in `folder`, unless it is there. A machine that has that folder needs no data or network."""
    path = folder / f"{name}.npz"
    if path.exists():
        return
    if name in PREAMBLES:  # stored too, so that a version that doesn't know the workload can run it
        tokenize("logs", data, folder)
        _write(path, _with_preamble(_read(folder / "logs.npz"), *PREAMBLES[name]))
    elif name in FILES:
        _write(path, _prepare(name, data))


def _prepare(name: str, data: Path) -> list[Example]:
    from benchmarks.shapes import SMOLLM2
    from workbench.config.train import TrainConfig
    from workbench.data.prepare import prepare

    trl = importlib.util.find_spec("trl")
    if not (data / FILES[name]).exists() or not (trl and trl.origin):
        raise InputError(data / FILES[name], "this file and trl are needed", "See docs/performance.md for both.")
    template = Path(trl.origin).parent / "chat_templates" / "qwen2_5.jinja"
    settings = {"model": SMOLLM2, "data": data / FILES[name], "chat_template": template, "val_fraction": 0}
    settings |= {"objective": "dpo" if name == "preference" else "sft", "skip_bad_rows": True}
    if name == "logs":
        settings |= {"max_length": 16384, "rope_scaling": "linear"}  # past the length of the tokenizer's own model
    examples = list(prepare(TrainConfig.from_dict(settings)).train)
    if name == "logs":
        return [Example((sequence,)) for example in examples for sequence in example.sequences]
    return examples


def _write(path: Path, examples: list[Example]) -> None:
    sequences = [sequence for example in examples for sequence in example.sequences]
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(
        path,
        tokens=np.concatenate([sequence.tokens for sequence in sequences]),
        trained=np.concatenate([sequence.trained for sequence in sequences]),
        lengths=[len(sequence) for sequence in sequences],
        counts=[len(example.sequences) for example in examples],
    )


def steps(name: str, folder: Path, count: int, batch_size: int) -> list[list[Example]]:
    """`random-N` is sequences of N tokens with nothing to share, all trained."""
    random = np.random.default_rng(0)
    if name.startswith("random-"):
        shape = count * batch_size, int(name.removeprefix("random-"))
        chosen = [Example((TokenSequence(row, np.ones(len(row))),)) for row in random.integers(3, 49000, shape)]
    else:
        examples = _read(folder / f"{name}.npz")
        whole_batches = len(examples) // batch_size * batch_size
        epochs = [
            random.permutation(len(examples))[:whole_batches] for _ in range(count * batch_size // whole_batches + 1)
        ]
        chosen = [examples[index] for index in np.concatenate(epochs)]
    return [chosen[step * batch_size : (step + 1) * batch_size] for step in range(count)]


def _read(path: Path) -> list[Example]:
    stored = np.load(path)
    ends = np.cumsum(stored["lengths"])[:-1]
    sequences = map(TokenSequence, np.split(stored["tokens"], ends), np.split(stored["trained"], ends))
    return [Example(tuple(next(sequences) for _ in range(size)), row) for row, size in enumerate(stored["counts"])]


def _with_preamble(logs: list[Example], shared: int, kept: int) -> list[Example]:
    preamble = np.random.default_rng(1).integers(3, 49000, shared)
    examples = []
    for (log,) in (example.sequences for example in logs):
        if len(log) >= kept and log.trained[-kept:].any():
            marks = np.append(np.zeros(shared, bool), log.trained[-kept:])
            examples.append(Example((TokenSequence(np.append(preamble, log.tokens[-kept:]), marks),)))
    return examples


def prompt_of(example: Example) -> list[int]:
    """The tokens before the first trained one."""
    sequence = example.sequences[0]
    return sequence.tokens[: np.argmax(sequence.trained)].tolist()
