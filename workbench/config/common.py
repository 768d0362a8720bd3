"""The settings of a run that every objective has. An objective's own group of settings extends `CommonConfig`."""

import math
from dataclasses import dataclass
from typing import Literal

from workbench.config.data import DataConfig
from workbench.config.engine import EngineConfig
from workbench.config.settings import Facts, Settings, setting
from workbench.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig(Settings):
    """How long a run is, and what each step gets."""

    title = "Training"

    objective: str = setting("sft", "")  # `TrainConfig` adds the choices and the help, from the registered objectives
    steps: int | None = setting(None, "Optimizer steps to take, in place of epochs.", least=1, resume=True)
    epochs: float | None = setting(
        None,
        "Passes over the data. Default: 1; up to 10 for a small table of texts and labels.",
        above=0,
        most=1e6,
        resume=True,
    )
    batch_size: int = setting(8, "Examples (GRPO: prompts) in each step, over all workers.", least=1, sweep=True)
    lr: float | None = setting(
        None, "Peak learning rate. Default: suits the objective and the method.", least=0, sweep=True
    )
    schedule: Literal["cosine", "linear", "constant"] = setting(
        "cosine", "How the learning rate falls after warm-up.", sweep=True
    )
    warmup_steps: int | None = setting(
        None, "Steps until the peak learning rate. Default: 5% of the run.", least=0, sweep=True
    )
    max_new_tokens: int = setting(256, "Longest reply in tokens, also to a sample prompt.", least=1)
    curriculum_length: int | None = setting(
        None, "Cut plain text into pieces this long at first, and let them grow to full length.", least=8
    )
    curriculum_steps: int | None = setting(None, "Steps until full length. Default: half the run.", least=1)
    workers: int = setting(1, "Processes that share each step, one for each GPU.", least=1, most=1024, resume=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps and self.epochs:
            raise InputError("--steps", "contradicts --epochs", "Give one of the two.")
        if self.curriculum_steps and not self.curriculum_length:
            raise InputError("--curriculum-steps", "needs a length to start from", "Add --curriculum-length.")


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig(Settings):
    """When a run is validated and saved."""

    title = "Validation and saves"
    shared_facts = Facts(resume=True)

    eval_every: int | None = setting(
        None, "Steps between validations; 0 is only at the start and the end. Default: a tenth of the run.", least=0
    )
    val_examples: int = setting(32, "Size of the fixed sample that is validated; 0 validates nothing.", least=0)
    patience: int | None = setting(
        None, "Stop after this many validations without a new best, and make the best the result.", least=1
    )
    save_every: int | None = setting(
        None, "Steps between checkpoints; 0 is none. Default: at each validation, and every ten minutes.", least=0
    )
    keep_last: int = setting(2, "How many of the last checkpoints are kept, besides the best.", least=1)
    sample_prompt: tuple[str, ...] = setting((), "A prompt that the model answers at each validation.", free_text=True)
    sample_image: tuple[str, ...] = setting((), "An image for each sample prompt, in their order.", path=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.sample_image) > len(self.sample_prompt):
            raise InputError("--sample-image", "has no prompt to go with", "Give a --sample-prompt for each.")


@dataclass(frozen=True, kw_only=True)
class CommonConfig(CheckpointConfig, ScheduleConfig, DataConfig, EngineConfig):
    """All of a run's settings but those that only some objectives read."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.curriculum_length and self.curriculum_length >= (self.max_length or math.inf):
            what = f"{self.curriculum_length} leaves no room to grow to {self.max_length} tokens"
            raise InputError("--curriculum-length", what, "Lower it, or raise --max-length.")


@dataclass(frozen=True, kw_only=True)
class ReferenceConfig(CommonConfig):
    """For objectives that measure the model against its reference: itself, as it was at the start of the run."""

    title = "Reference model"

    beta: float | None = setting(
        None,
        "Pull towards the starting model. Default: 0.1; 0 for GRPO, where it weighs a KL term.",
        least=0,
        sweep=True,
    )
