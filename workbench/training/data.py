"""The data of a run: prepared from its settings, or tokenized by a script."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from workbench.config.train import TrainConfig
from workbench.data.examples import Example, TokenSequence
from workbench.data.prepare import load_renderer, prepare
from workbench.data.render import Renderer
from workbench.data.rows import Row
from workbench.errors import InputError
from workbench.models import length_limit
from workbench.progress import OnProgress, ignore
from workbench.training.schedule import is_document

_SHORTEST_PROMPT = 8
_BLANK_STEPS = 100  # in an epoch without data


class TrainingData(Protocol):
    """What a run needs of its data. `fingerprint` covers the tokens, the masks and the split."""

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
        for sequence in _sequences(itertools.chain(train, validation)):
            self.longest = max(self.longest, len(sequence))
            digest.update(sequence.identities.tobytes() + sequence.trained.tobytes())
        self.fingerprint = digest.hexdigest()
        if self.longest > (limit := length_limit(config)):
            raise InputError("examples", f"one has {self.longest} tokens", f"Raise max_length, which is {limit}.")
        self.renderer = _start_renderer(config) or load_renderer(config)

    def row(self, example: Example) -> Row:
        raise InputError("examples", "this objective needs rows, not tokens", 'Pass rows such as {"prompt": [...]}.')


class BlankPrompts:
    """Stands for the data of a run whose environment makes up each task in `reset`."""

    def __init__(self, config: TrainConfig) -> None:
        self.renderer = _start_renderer(config) or load_renderer(config)
        blank = TokenSequence.prompt(self.renderer.prompt([{"role": "user", "content": ""}]))
        tasks = [Example((blank,), row) for row in range(_BLANK_STEPS * config.batch_size + config.val_examples)]
        self.validation, self.train = tasks[: config.val_examples], tasks[config.val_examples :]
        self.longest, self.fingerprint = len(blank), self.renderer.fingerprint

    def row(self, example: Example) -> Row:
        return Row({"prompt": [{"role": "user", "content": ""}]}, f"task {example.row + 1}")


def load_data(config: TrainConfig, on_progress: OnProgress = ignore) -> TrainingData:
    """Prepare the data that the settings name, and refuse what the run could not train on."""
    # The limit is resolved now, so that the settings' own rules refuse what doesn't suit it.
    limited = config.replace(max_length=_example_limit(config))
    if not (config.data or config.workload.needs_data):
        return BlankPrompts(config)
    data = prepare(limited, on_progress, _start_renderer(config))
    check_data(config, data)
    return data


def check_data(config: TrainConfig, data: TrainingData) -> None:
    """Refuse settings that don't suit the data."""
    if config.curriculum_length and not any(map(is_document, _sequences(data.train))):
        raise InputError("--curriculum-length", "the data has no plain text, and replies can't be cut", "Drop it.")
    if config.patience and not (data.validation and config.val_examples):
        raise InputError("--patience", "nothing is validated", "Add --val-data, or raise --val-fraction.")
    sample_prompts(config, data.renderer)  # refuses a bad one before the model is loaded


def sample_prompts(config: TrainConfig, renderer: Renderer) -> list[TokenSequence]:
    """The tokens of each `--sample-prompt`."""
    prompts = []
    for text, image in itertools.zip_longest(config.sample_prompt, config.sample_image):
        content = [{"type": "image", "image": image}, {"type": "text", "text": text}] if image else text
        try:
            prompts.append(renderer.prompt_sequence([{"role": "user", "content": content}]))
        except InputError as error:
            raise InputError("--sample-image" if image else "--sample-prompt", error.what, error.fix) from None
    return prompts


def _example_limit(config: TrainConfig) -> int:
    """The most tokens of an example from the data: what leaves room for those that the objective generates."""
    limit, workload = length_limit(config), config.workload
    if not workload.new_tokens:
        return limit
    if (workload.max_prompt_length or _SHORTEST_PROMPT) + workload.new_tokens > limit:
        what = f"{workload.new_tokens} and the prompt don't fit in {limit} tokens"
        raise InputError("--max-new-tokens", what, "Lower it or --max-prompt-length, or raise --max-length.")
    return workload.max_prompt_length or limit - workload.new_tokens


def _sequences(examples: Iterable[Example]) -> Iterator[TokenSequence]:
    return (sequence for example in examples for sequence in example.sequences)


def _start_renderer(config: TrainConfig) -> Renderer | None:
    """A run that goes on from another keeps the template which that one taught the model."""
    if config.start_from and not config.chat_template and (Path(config.start_from) / "chat_template.jinja").is_file():
        return Renderer.load(config.start_from, None, config.tool_format == "tags", config.image_size, config.thinking)
    return None
