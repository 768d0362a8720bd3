"""A loaded model with its renderer."""

import secrets
import time
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import cast

from workbench.config.chat import LoadSettings, ReplySettings
from workbench.data.examples import TokenSequence
from workbench.data.render import Renderer
from workbench.engines import load_for_inference
from workbench.engines.adapter import is_adapter, read_adapter, read_settings
from workbench.engines.protocol import Sampled, Sampling
from workbench.errors import InputError, OutOfMemory
from workbench.inference.conversation import Reply
from workbench.inference.source import Source
from workbench.models import context_length, model_config, model_folder
from workbench.models.base_weights import base_of
from workbench.models.rope import scaled_config
from workbench.progress import OnProgress, Progress, ignore
from workbench.public_names import public_name
from workbench.replies.parsing import Message, Tools, opened_reasoning
from workbench.replies.streaming import GrowingText

_NO_LIMIT = 2**31


class TooLong(InputError):
    """A conversation that leaves no room for a reply."""


class Model:
    """Use it from the thread that loaded it: MLX binds its streams to a thread."""

    def __init__(self, source: Source, settings: LoadSettings, on_progress: OnProgress = ignore) -> None:
        self.name = source.name
        base = base_model(source, settings, on_progress)
        self.base_name = base and public_name(base)  # None for a model that was tuned from nothing known
        weights = base if base and is_adapter(Path(source.location)) else source.location
        self.renderer = load_renderer(source, settings)
        model_folder(weights, on_progress=on_progress)
        on_progress(Progress(f"Loading {self.name}"))
        self.engine = load_for_inference(source.location, settings.engine, settings.dtype, settings.base_model or "")
        self.context = context_length(scaled_config(model_config(weights), self.engine.config)) or _NO_LIMIT

    def reply(
        self, messages: list[Message], tools: Tools, settings: ReplySettings, base: bool = False
    ) -> Generator[Reply, None, None]:
        """The next reply after each of its tokens. With `base`, the untuned model gets the very same prompt."""
        prompt = self.renderer.prompt_sequence(messages, tools)
        if len(prompt) >= self.context:
            what = f"its {len(prompt)} tokens leave no room in the model's context of {self.context}"
            raise TooLong("The conversation", what, "Shorten or clear it.")
        sampling = Sampling(
            max_tokens=min(settings.max_tokens, self.context - len(prompt)),
            temperature=settings.temperature,
            top_p=settings.top_p,
            top_k=settings.top_k,
            stop_tokens=tuple(self.renderer.stop_tokens),
            seed=secrets.randbelow(2**31) if settings.seed is None else settings.seed,
        )
        opening, started = reply_opening(self.renderer, prompt), 0.0
        text = GrowingText(self.renderer.decode, settings.stop)
        try:
            with closing(cast(Generator[Sampled, None, None], self.engine.sample([prompt], sampling, base))) as tokens:
                for count, (_, token, finish) in enumerate(tokens, 1):
                    started = started or time.perf_counter()
                    if finish != "stop":
                        text.add(token)
                    finish = "stop" if text.stopped else finish
                    written = opening + (text.whole() if finish else text.so_far())
                    yield Reply(written, finish, len(prompt), count, time.perf_counter() - started)
                    if finish:
                        return
        except OutOfMemory:
            raise OutOfMemory(f"Out of memory with a conversation of {len(prompt)} tokens. Shorten it.") from None


def base_model(source: Source, settings: LoadSettings, on_progress: OnProgress = ignore) -> str | None:
    """The model that the source was tuned from, where that is known."""
    folder = Path(source.location)
    trained = read_settings(folder)
    if not trained and not is_adapter(folder):
        if settings.base_model:
            raise InputError("--base-model", f"{source.name} is not an adapter", "Drop it.")
        return None
    if settings.base_model:
        return settings.base_model
    if base := (trained or read_adapter(folder)).model:
        return base_of(folder, base, on_progress) if is_adapter(folder) else base
    raise InputError(folder, "names no base model", "Give it with --base-model.")


def load_renderer(source: Source, settings: LoadSettings) -> Renderer:
    """That of training. An adapter from elsewhere may have no tokenizer, and then uses its base model's."""
    folder = Path(source.location)
    if not is_adapter(folder):
        return Renderer.load(model_folder(source.location, weights=False))
    if (folder / "tokenizer.json").is_file():
        return Renderer.load(folder)
    return Renderer.load(model_folder(base_model(source, settings) or "", weights=False))


def reply_opening(renderer: Renderer, prompt: TokenSequence) -> str:
    """What belongs to a reply although it stands at the end of the prompt."""
    return opened_reasoning(renderer.decode(prompt.tokens[-16:]))
