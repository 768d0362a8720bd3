"""Replay an agent's log against the server, with side requests between its turns: `python -m benchmarks.prompt_cache`.

A token has been seen before if an earlier prompt has the same start up to it. A prompt's last token doesn't count,
since it must be computed for its logits. Each request asks for one token, so its time is the time to the first token.
The servers take turns at each request, so that other work on the machine slows all alike.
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
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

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
# Importing our package first gives the peer the fast BLAS too, on Linux. It lacks a name for Qwen3.5's text model.
_MLX_LM_SERVER = """
import workbench.engines.mlx, mlx_lm.server, mlx_lm.utils
mlx_lm.utils.MODEL_REMAPPING["qwen3_5_text"] = "qwen3_5"
mlx_lm.server.main()
"""
_MLX_LM_CACHE = ("--prompt-cache-size", "1000")  # so that it evicts nothing


class _Measured(NamedTuple):
    """One request on one server."""

    tokens: int
    cached: int
    seconds: float
    cpu_seconds: float


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["qwen-toy", "qwen3.5-toy"], help="shapes, or published models")
    parser.add_argument("--log", default="traces/claude_code.jsonl", help="within --data")
    parser.add_argument("--turns", type=int, default=40, help="at most")
    parser.add_argument("--servers", nargs="+", default=[*this_machine().engines, "mlx_lm.server"])
    race.add_folders(parser)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    replayed, rows = list(_requests(arguments.data / arguments.log))[: 2 * arguments.turns], []
    warm_up = {"messages": [{"role": "user", "content": "Hello"}], "tools": replayed[0]["tools"][:1]}
    requests = [warm_up, *replayed]
    for name in arguments.models:
        folder = _with_tokenizer(name)
        seen = _seen_before(Renderer.load(folder), requests)
        for server, measured in _replay(arguments.servers, folder, requests).items():
            rows.append({"model": name, "server": server} | _summary(measured[1:], seen[1:]))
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


def _seen_before(renderer: Renderer, requests: list[Json]) -> list[int]:
    prompts = [np.array(renderer.prompt(conversation(body["messages"]), body.get("tools"))) for body in requests]
    return [
        max((common_prefix(earlier, prompt[:-1]) for earlier in prompts[:index]), default=0)
        for index, prompt in enumerate(prompts)
    ]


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


def _replay(servers: list[str], folder: Path, requests: list[Json]) -> dict[str, list[_Measured]]:
    with ExitStack() as stack:
        running = [stack.enter_context(_running(server, folder)) for server in servers]
        by_request = [[_measure(body, *server) for server in running] for body in requests]
    return dict(zip(servers, map(list, zip(*by_request, strict=True)), strict=True))


def _measure(body: Json, client: httpx2.Client, process: psutil.Process) -> _Measured:
    asked = body | {"model": "default_model", "max_tokens": 1, "temperature": 0}
    started, cpu_before = time.perf_counter(), sum(process.cpu_times()[:2])
    response = client.post("chat/completions", json=asked)
    seconds, cpu_seconds = time.perf_counter() - started, sum(process.cpu_times()[:2]) - cpu_before
    if response.is_error:
        raise SystemExit(f"A server answered with status {response.status_code}: {response.text}")
    usage = response.json()["usage"]
    cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    return _Measured(usage["prompt_tokens"], cached, seconds, cpu_seconds)


def _summary(measured: list[_Measured], seen: list[int]) -> Json:
    """A cache may hold more than was seen, such as a reply. That makes up for no miss in another request."""
    turns = measured[::2]
    return {
        "tokens": sum(request.tokens for request in measured),
        "seen_before": sum(seen),
        "seen_and_cached": sum(min(request.cached, count) for request, count in zip(measured, seen, strict=True)),
        "turn_seconds": [turn.seconds for turn in turns],
        "turn_cpu_seconds": [turn.cpu_seconds for turn in turns],
    }


@contextmanager
def _running(server: str, folder: Path) -> Iterator[tuple[httpx2.Client, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    if server == "mlx_lm.server":
        words = ["-c", _MLX_LM_SERVER, "--model", str(folder), "--port", port, "--log-level", "ERROR", *_MLX_LM_CACHE]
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
    share = row["seen_and_cached"] / row["seen_before"]
    counts = f"{row['seen_before']:,} of {row['tokens']:,} tokens were seen before, and {share:.1%} of those cached"
    times = [f"{statistics.median(row[key]):.3f} s ({sum(row[key]):.1f} s in all)" for key in row if "seconds" in key]
    return f"{row['model']} on {row['server']}: {counts}; first token after {times[0]}, of CPU {times[1]}"


if __name__ == "__main__":
    main()
