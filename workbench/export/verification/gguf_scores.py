"""What llama.cpp and Ollama make of a GGUF export.

Each gives the log-probabilities of the rows' trained tokens, with NaN where it tells none, and whether it writes a
conversation just as training did.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench.data.examples import TokenSequence
from workbench.data.render import Message, Renderer
from workbench.errors import Failure
from workbench.export.formats.gguf.modelfile import prompt_text
from workbench.export.formats.gguf.vocabulary import added_start, must_not_think
from workbench.export.verification.servers import OLLAMA_MODEL, llama_server, ollama_server
from workbench.progress import OnProgress, Progress

CONTEXT = 1024
# Text on which tokenizers tend to differ.
CONVERSATION: list[Message] = [
    {
        "role": "user",
        "content": "What's 12345 + 6.5?\n\n  Say it in café, 日本語 or\tdef f(x): return x_1  # it's fine",
    },
    {"role": "assistant", "content": "It is 12,351.5."},
    {"role": "user", "content": "Thanks!"},
]


def with_llama_cpp(
    folder: Path, renderer: Renderer, rows: Sequence[TokenSequence], on_progress: OnProgress
) -> tuple[np.ndarray, bool]:
    prompt = prompt_text(renderer, CONVERSATION)
    with llama_server(folder, CONTEXT) as server:
        written = server.ask("/apply-template", messages=CONVERSATION)["prompt"]
        if server.ask("/tokenize", content=prompt, add_special=True)["tokens"] != renderer.prompt(CONVERSATION):
            raise Failure("a conversation gets other tokens than in training")
        scores = []
        for before, token in _targets(rows, "llama.cpp", on_progress):
            # The bias forces the token, while the probability that is reported is that before any bias.
            forced = {"logit_bias": [[token, 1000]], "temperature": 0, "n_predict": 1, "n_probs": 1}
            told = server.ask("/completion", prompt=before, cache_prompt=True, **forced).get("completion_probabilities")
            scores.append(told[0]["logprob"] if told else np.nan)
    return np.array(scores, float), written == prompt


def with_ollama(
    folder: Path, renderer: Renderer, rows: Sequence[TokenSequence], on_progress: OnProgress
) -> tuple[np.ndarray, bool]:
    options = {"num_ctx": CONTEXT, "num_predict": 1, "temperature": 0}
    if threads := os.environ.get("OMP_NUM_THREADS"):
        options["num_thread"] = int(threads)
    common = {"model": OLLAMA_MODEL, "stream": False, "options": options}
    start, prompt = added_start(renderer), prompt_text(renderer, CONVERSATION)
    with ollama_server(folder) as server:
        chat = common | {"messages": CONVERSATION} | ({"think": False} if must_not_think(renderer) else {})
        told = server.ask("/api/chat", _debug_render_only=True, **chat)
        written = told.get("_debug_info", {}).get("rendered_template", "")
        same_template = written in (prompt, start + prompt)
        # It doesn't tell its tokens, only their number.
        length = server.ask("/api/chat", **chat).get("prompt_eval_count")
        if same_template and length != len(renderer.prompt(CONVERSATION)):
            raise Failure("a conversation gets other tokens than in training")
        added = "" if written.startswith(start) else start  # unless its template writes the start token, it adds one
        scores = []
        for before, token in _targets(rows, "Ollama", on_progress):
            # Ollama takes only text, and tells only of the 20 likeliest tokens.
            text = renderer.decode(before)
            likeliest: list[dict[str, Any]] = []
            if renderer.tokenizer.encode(text, add_special_tokens=False).ids == before:
                raw = {"prompt": text.removeprefix(added), "raw": True}
                told = server.ask("/api/generate", logprobs=True, top_logprobs=20, **raw, **common)
                likeliest = told["logprobs"][0]["top_logprobs"] if told.get("logprobs") else []
            wanted = renderer.decode([before[-1], token]).removeprefix(renderer.decode(before[-1:]))
            found = [entry["logprob"] for entry in likeliest if entry["token"] == wanted and "\ufffd" not in wanted]
            scores.append(found[0] if len(found) == 1 else np.nan)
    return np.array(scores, float), same_template


def _targets(rows: Sequence[TokenSequence], consumer: str, on_progress: OnProgress) -> Iterator[tuple[list[int], int]]:
    """Each trained token, after the tokens before it."""
    places = [(row.tokens, at) for row in rows for at in np.flatnonzero(row.trained)]
    for done, (tokens, at) in enumerate(places):
        on_progress(Progress(f"Verifying with {consumer}", done, len(places)))
        yield tokens[:at].tolist(), int(tokens[at])
