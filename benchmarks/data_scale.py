"""How preparing data scales: a large JSON Lines file, and agent logs of growing length.

python -m benchmarks.data_scale --megabytes 1000
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from workbench.config.data import DataConfig
from workbench.data.prepare import load_renderer
from workbench.data.rows import Row
from workbench.data.tokenization.row_tokenizer import RowTokenizer
from workbench.models import model_folder

Text = Callable[[int], str]
BASELINE_BYTES = 10_000_000
WINDOW_LIMITS = (8192, 1024, 512)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=float, default=20, help="Size of the file. Default: 20.")
    parser.add_argument("--turns", type=int, default=300, help="Turns of the shorter log. Default: 300.")
    parser.add_argument("--chat-template", action="append", default=[], help="Also time the logs under this one.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ["WORKBENCH_HOME"] = home
        config = DataConfig(model=arguments.model)
        # The first use of a model imports transformers. Here, that would count towards every child's peak memory.
        run("show", "pirate-chat", arguments.model)
        text = random_text(config)
        file = Path(home) / "rows.jsonl"
        write_conversations(file, arguments.megabytes, text)
        result: dict[str, Any] = {"cores": os.cpu_count(), "file": time_file(file, arguments.model)}
        result["logs"] = [
            time_logs(config.replace(chat_template=template), arguments.turns, text)
            for template in (None, *arguments.chat_template)
        ]
    print(json.dumps(result, indent=2))


def random_text(config: DataConfig) -> Text:
    """Words from the model's vocabulary, with Zipf's frequencies. No two texts are alike, so nothing is reused."""
    renderer = load_renderer(config)
    pieces = (renderer.decode([token]) for token in range(renderer.tokenizer.get_vocab_size()))
    words = np.array(
        [piece for piece in pieces if piece[:1] == " " and piece[1:].isalpha() and piece.isascii()], object
    )
    generator = np.random.default_rng(0)
    return lambda count: "".join(words[(len(words) ** generator.random(count)).astype(int) - 1]).strip() + "."


def write_conversations(path: Path, megabytes: float, text: Text) -> None:
    with path.open("w") as file:
        size = 0
        for turns in itertools.cycle((1, 1, 2, 4)):
            roles = [("user", 50), ("assistant", 120)] * turns
            messages = [{"role": role, "content": text(words)} for role, words in roles]
            size += file.write(json.dumps({"messages": messages}) + "\n")
            if size >= megabytes * 1e6:
                break


def time_file(file: Path, model: str) -> dict[str, Any]:
    """Whole commands, start-up included. The tokenizer has been loaded once before."""
    _, preview = run("show", file, model)
    report, first = run("inspect", file, model)
    _, again = run("inspect", file, model)
    baseline = baseline_seconds(file, model)
    counts = {"bytes": file.stat().st_size, "rows": report["rows"], "tokens": report["tokens"]}
    timings = {"preview": preview, "first": first, "again": again, "baseline_cpu_seconds": round(baseline, 1)}
    return counts | timings | {"first_over_baseline": round(first["cpu_seconds"] / baseline, 2)}


def run(action: str, file: Path | str, model: str) -> tuple[Any, dict[str, float]]:
    command = [sys.executable, "-m", "workbench", "data", action, str(file), "--model", model, "--json"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read()
        _, _, usage = os.wait4(process.pid, 0)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    seconds = {"seconds": time.perf_counter() - start, "cpu_seconds": usage.ru_utime + usage.ru_stime}
    return json.loads(output), {name: round(value, 2) for name, value in (seconds | {"peak_gib": peak / 2**30}).items()}


def baseline_seconds(file: Path, model: str) -> float:
    """transformers renders and tokenizes each of the first rows once, without masks; scaled to the whole file."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_folder(model, weights=False))
    with file.open("rb") as rows:
        lines = rows.readlines(BASELINE_BYTES)
    start = time.process_time()
    for line in lines:
        tokenizer.apply_chat_template(json.loads(line)["messages"])
    return (time.process_time() - start) * file.stat().st_size / sum(map(len, lines))


def time_logs(config: DataConfig, turns: int, text: Text) -> dict[str, Any]:
    """A log, and one ten times as long, cut into windows under each of `WINDOW_LIMITS`."""
    logs = [Row({"messages": agent_log(length, text)}, "log") for length in (20, turns, 10 * turns)]
    seconds: dict[int, list[float]] = {}
    for limit in WINDOW_LIMITS:
        row_tokenizer, times = (
            RowTokenizer(load_renderer(config), config.replace(shorten_preamble=True), "supervised", limit),
            [],
        )
        for row in logs:
            start = time.process_time()
            row_tokenizer.tokenize([row])
            times.append(round(time.process_time() - start, 2))
        seconds[limit] = times[1:]  # the first log only warms up
    name = Path(config.chat_template).name if config.chat_template else "the model's"
    return {"template": name, "turns": [turns, 10 * turns], "cpu_seconds_by_limit": seconds}


def agent_log(turns: int, text: Text) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = [{"role": "system", "content": text(400)}]
    for turn in range(turns):
        if turn % 10 == 0:
            messages.append({"role": "user", "content": text(60)})
        messages.append({"role": "assistant", "content": text(30)})
        if turn % 10 < 9:
            function = {"name": "run", "arguments": {"command": text(15)}}
            messages[-1]["tool_calls"] = [{"type": "function", "function": function}]
            messages.append({"role": "tool", "content": text(5000 if turn % 50 == 7 else 250)})
    return messages


if __name__ == "__main__":
    main()
