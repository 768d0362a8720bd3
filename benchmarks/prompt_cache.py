"""Replay an agent's log against the server, with side requests between its turns: `python -m benchmarks.prompt_cache`.

A token has been seen before if an earlier prompt has the same start up to it. Each request asks for one token, so its
time is the time to the first token.
"""

import argparse
import importlib.util
import json
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx2
import numpy as np
import psutil
from safetensors.numpy import load_file, save_file

from benchmarks import race, shapes
from workbench.config.source import SourceConfig
from workbench.data.packing import common_prefix
from workbench.data.render import Renderer
from workbench.data.rows import Row
from workbench.data.schemas.messages import conversation
from workbench.data.sources import read_rows
from workbench.machine import this_machine
from workbench.models import model_folder

Json = dict[str, Any]
# Importing our package first gives the peer the fast BLAS too, on Linux.
_MLX_LM_SERVER = "import workbench.engines.mlx; from mlx_lm.server import main; main()"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["qwen-toy", "qwen3.5-toy"], help="shapes, or published models")
    parser.add_argument("--log", default="traces/claude_code.jsonl", help="within --data")
    parser.add_argument("--turns", type=int, default=40, help="at most")
    parser.add_argument("--servers", nargs="+", default=[*this_machine().engines, "mlx_lm.server"])
    race.add_folders(parser)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    requests, rows = list(_requests(arguments.data / arguments.log))[: 2 * arguments.turns], []
    for name in arguments.models:
        folder = _with_tokenizer(name)
        seen = _seen_before(Renderer.load(folder), requests)
        for server in arguments.servers:
            rows.append({"model": name, "server": server, "seen_before": seen} | _replay(server, folder, requests))
            race.save(arguments.out / "prompt_cache.json", rows)
            print(_describe(rows[-1]), flush=True)


def _requests(log: Path) -> Iterator[Json]:
    """Each turn of the log's first conversation, and after it a request for a title."""
    content = next(row for row in read_rows(str(log), SourceConfig()) if isinstance(row, Row)).content
    messages = list(map(_on_the_wire, content["messages"]))
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and index:
            yield {"messages": messages[:index], "tools": content["tools"]}
            yield {"messages": [{"role": "user", "content": f"Write a title for step {index} of this session."}]}


def _on_the_wire(message: Json) -> Json:
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return {key: value for key, value in message.items() if key != "weight"} | ({"tool_calls": calls} if calls else {})


def _seen_before(renderer: Renderer, requests: list[Json]) -> int:
    prompts = [np.array(renderer.prompt(conversation(body["messages"]), body.get("tools"))) for body in requests]
    return sum(
        max((common_prefix(earlier, prompt) for earlier in prompts[:index]), default=0)
        for index, prompt in enumerate(prompts)
    )


def _with_tokenizer(name: str) -> Path:
    """A shape gets SmolLM2's tokenizer and its own family's template."""
    if name not in shapes.SHAPES:
        return shapes.model(name)

    def write(folder: Path) -> None:
        weights = shapes.model(name) / "model.safetensors"
        (folder / "config.json").symlink_to(weights.with_name("config.json"))
        if this_machine().device == "cpu":  # mlx-lm keeps the stored dtype, and bf16 is many times slower there
            widened = {key: array.astype(np.float32) for key, array in load_file(weights).items()}
            save_file(widened, folder / weights.name, {"format": "pt"})
        else:
            (folder / weights.name).symlink_to(weights)
        for file in model_folder(shapes.SMOLLM2, weights=False).glob("tokenizer*.json"):
            (folder / file.name).symlink_to(file.resolve())
        trl = importlib.util.find_spec("trl")
        assert trl and trl.origin
        template = "qwen3_5_think" if name.startswith("qwen3.5") else "qwen2_5"
        (folder / "chat_template.jinja").symlink_to(Path(trl.origin).parent / "chat_templates" / f"{template}.jinja")

    return shapes.made_once(f"{name}-with-tokenizer", write)


def _replay(server: str, folder: Path, requests: list[Json]) -> Json:
    seconds, cpu_seconds, usages = [], [], []
    with _running(server, folder) as (client, process):
        warm_up = {"messages": [{"role": "user", "content": "Hello"}], "tools": requests[0]["tools"][:1]}
        for body in [warm_up, *requests]:
            started, cpu_before = time.perf_counter(), sum(process.cpu_times()[:2])
            asked = body | {"model": "default_model", "max_tokens": 1, "temperature": 0}
            usages.append(client.post("chat/completions", json=asked).raise_for_status().json()["usage"])
            seconds.append(time.perf_counter() - started)
            cpu_seconds.append(sum(process.cpu_times()[:2]) - cpu_before)
    cached = sum(usage.get("prompt_tokens_details", {}).get("cached_tokens", 0) for usage in usages[1:])
    tokens = sum(usage["prompt_tokens"] for usage in usages[1:])
    return {"tokens": tokens, "cached": cached, "turn_seconds": seconds[1::2], "turn_cpu_seconds": cpu_seconds[1::2]}


@contextmanager
def _running(server: str, folder: Path) -> Iterator[tuple[httpx2.Client, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    if server == "mlx_lm.server":
        words = ["-c", _MLX_LM_SERVER, "--model", str(folder), "--port", port, "--log-level", "ERROR"]
    else:
        words = ["-m", "workbench", "serve", str(folder), "--port", port, "--name", "default_model", "--engine", server]
    with (
        subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}/v1", timeout=3600, trust_env=False) as client,
    ):
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", int(port))):
                    break
                time.sleep(0.2)
            yield client, psutil.Process(process.pid)
        finally:
            process.kill()


def _describe(row: Json) -> str:
    share = row["cached"] / row["seen_before"]
    counts = f"{row['cached']:,} of {row['tokens']:,} tokens cached, {share:.1%} of those seen before"
    times = [f"{statistics.median(row[key]):.3f} s ({sum(row[key]):.1f} s in all)" for key in row if "seconds" in key]
    return f"{row['model']} on {row['server']}: {counts}; first token after {times[0]}, of CPU {times[1]}"


if __name__ == "__main__":
    main()
