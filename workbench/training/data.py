"""The data of a run: prepared from its settings, or tokenized by a script."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from workbench.config.train import TrainConfig
from workbench.data.examples import Example
from workbench.data.prepare import load_renderer, prepare
from workbench.data.render import Renderer
from workbench.data.rows import Row
from workbench.errors import InputError
from workbench.models import length_limit
from workbench.progress import OnProgress, ignore
from workbench.training.generation import sample_prompts
from workbench.training.schedule import is_document


class TrainingData(Protocol):
    @property
    def train(self) -> Sequence[Example]: ...

    @property
    def validation(self) -> Sequence[Example]: ...

    @property
    def renderer(self) -> Renderer: ...

    @property
    def longest(self) -> int: ...

    @property
    def fingerprint(self) -> str: ...

    def row(self, example: Example) -> Row: ...


class OwnExamples:
    """Examples that a script has tokenized itself."""

    def __init__(self, config: TrainConfig, train: Sequence[Example], validation: Sequence[Example] = ()) -> None:
        self.train, self.validation = train, validation
        if not any(example.trained_tokens for example in train):
            raise InputError("examples", "no token is marked as trained", "Mark the tokens to be predicted.")
        self.longest, digest = 0, hashlib.sha256(str(len(train)).encode())
        for sequence in (one for part in (train, validation) for example in part for one in example.sequences):
            self.longest = max(self.longest, len(sequence))
            digest.update(sequence.identities.tobytes() + sequence.trained.tobytes())
        self.fingerprint = digest.hexdigest()
        if self.longest > (limit := length_limit(config)):
            raise InputError("examples", f"one has {self.longest} tokens", f"Raise max_length, which is {limit}.")
        self.renderer = _start_renderer(config) or load_renderer(config)

    def row(self, example: Example) -> Row:
        raise InputError("examples", "rewards need rows, not tokens", 'Pass rows such as {"prompt": [...]}.')


def load_data(config: TrainConfig, on_progress: OnProgress = ignore) -> TrainingData:
    # Resolved now, so that the settings' own rules refuse what doesn't suit it.
    limited = config.replace(max_length=_prompt_limit(config) if config.objective == "grpo" else length_limit(config))
    data = prepare(limited, on_progress, _start_renderer(config))
    if config.curriculum_length and not any(is_document(one) for example in data.train for one in example.sequences):
        raise InputError("--curriculum-length", "the data has no plain text, and replies can't be cut", "Drop it.")
    if config.patience and not (data.validation and config.val_examples):
        raise InputError("--patience", "nothing is validated", "Add --val-data, or raise --val-fraction.")
    sample_prompts(config, data.renderer)  # refuses a bad one before the model is loaded
    return data


def _prompt_limit(config: TrainConfig) -> int:
    limit = length_limit(config)
    if (config.max_prompt_length or 8) + config.max_new_tokens > limit:
        what = f"{config.max_new_tokens} and the prompt don't fit in {limit} tokens"
        raise InputError("--max-new-tokens", what, "Lower it or --max-prompt-length, or raise --max-length.")
    return config.max_prompt_length or limit - config.max_new_tokens


def _start_renderer(config: TrainConfig) -> Renderer | None:
    """A run that goes on from another keeps the template which that one taught the model."""
    if config.start_from and not config.chat_template and (Path(config.start_from) / "chat_template.jinja").is_file():
        return Renderer.load(config.start_from, None, config.tool_format == "tags", config.image_size)
    return None
