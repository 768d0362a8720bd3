"""Everything that describes a run."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from workbench import legacy
from workbench.config.data import DataConfig, DataKind
from workbench.config.engine import EngineConfig
from workbench.config.settings import Settings, describe, flag, setting
from workbench.errors import InputError
from workbench.storage import read_versioned, write_versioned

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig(Settings):
    title = "Training"

    objective: Literal["sft", "dpo", "grpo"] = setting(
        "sft", "Learn from examples (SFT), from better and worse answers (DPO) or from rewards (GRPO)."
    )
    steps: int | None = setting(None, "Optimizer steps to take, in place of epochs.", least=1)
    epochs: float | None = setting(None, "Passes over the data. Default: 1.", above=0, most=1e6)
    batch_size: int = setting(8, "Examples (GRPO: prompts) in each step, over all workers.", least=1)
    lr: float | None = setting(None, "Peak learning rate. Default: suits the objective and the method.", least=0)
    schedule: Literal["cosine", "linear", "constant"] = setting("cosine", "How the learning rate falls after warm-up.")
    warmup_steps: int | None = setting(None, "Steps until the peak learning rate. Default: 5% of the run.", least=0)
    curriculum_length: int | None = setting(
        None, "Cut plain text into pieces this long at first, and let them grow to full length.", least=8
    )
    curriculum_steps: int | None = setting(None, "Steps until full length. Default: half the run.", least=1)
    workers: int = setting(1, "Processes that share each step, one for each GPU.", least=1, most=1024)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps and self.epochs:
            raise InputError("--steps", "contradicts --epochs", "Give one of the two.")
        if self.curriculum_length and self.objective != "sft":
            raise InputError("--curriculum-length", "is for plain text", "Drop it, or use --objective sft.")
        if self.curriculum_steps and not self.curriculum_length:
            raise InputError("--curriculum-steps", "needs a length to start from", "Add --curriculum-length.")


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig(Settings):
    title = "Validation and saves"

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
    sample_prompt: tuple[str, ...] = setting((), "A prompt that the model answers at each validation.")
    sample_image: tuple[str, ...] = setting((), "An image for each sample prompt, in their order.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.sample_image) > len(self.sample_prompt):
            raise InputError("--sample-image", "has no prompt to go with", "Give a --sample-prompt for each.")


@dataclass(frozen=True, kw_only=True)
class ReferenceConfig(Settings):
    title = "DPO and GRPO"

    beta: float | None = setting(
        None, "Pull towards the starting model. Default: 0.1 for DPO; 0 for GRPO, where it weighs a KL term.", least=0
    )


@dataclass(frozen=True, kw_only=True)
class DpoConfig(Settings):
    title = "DPO"

    label_smoothing: float = setting(0.0, "The share of pairs taken to be labelled wrongly.", least=0, most=0.49)
    sft_weight: float = setting(0.0, "The weight of an SFT loss on the better answers.", least=0)


@dataclass(frozen=True, kw_only=True)
class GrpoConfig(Settings):
    title = "GRPO"

    reward: tuple[str, ...] = setting(
        (),
        "What scores a reply: exact_match, final_number, regex:PATTERN, json, json:SCHEMA_FILE, tool_call, "
        "length:CHARACTERS or FILE.py:FUNCTION.",
    )
    reward_weight: tuple[float, ...] = setting((), "A weight for each reward, in their order. Default: 1.")
    generations: int = setting(8, "Replies drawn for each prompt.", least=2, most=1024)
    max_new_tokens: int = setting(256, "Longest reply in tokens, also to a sample prompt.", least=1)
    max_prompt_length: int | None = setting(
        None, "Longest prompt in tokens. Default: what leaves room for the reply.", least=8
    )
    temperature: float = setting(1.0, "How freely replies are drawn.", above=0)
    clip: float = setting(0.2, "How far a token's probability may move on one batch of replies.", above=0)
    updates: int = setting(1, "Optimizer steps on each batch of replies.", least=1)
    truncated: Literal["keep", "mask"] = setting("keep", "Train on replies that hit the limit, or mask them.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reward_weight and len(self.reward_weight) != len(self.reward):
            counts = f"there are {len(self.reward_weight)} weights for {len(self.reward)} rewards"
            raise InputError("--reward-weight", counts, "Give one for each --reward, or none.")


@legacy.old_fields
@dataclass(frozen=True, kw_only=True)
class TrainConfig(GrpoConfig, DpoConfig, ReferenceConfig, CheckpointConfig, ScheduleConfig, DataConfig, EngineConfig):
    """A setting whose default is None is chosen when the run starts, and then stands in the run's `config.json`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.objective == "dpo" and self.beta == 0:
            raise InputError("--beta", "DPO learns nothing at 0", "Give more than 0, such as 0.1.")
        if self.reward and self.objective != "grpo":
            raise InputError("--reward", f"{self.objective.upper()} uses no rewards", "Add --objective grpo.")
        if self.curriculum_length and self.curriculum_length >= (self.max_length or math.inf):
            what = f"{self.curriculum_length} leaves no room to grow to {self.max_length} tokens"
            raise InputError("--curriculum-length", what, "Lower it, or raise --max-length.")

    def unused(self) -> list[str]:
        """The flags that were set, though only another objective or method reads them."""
        names = foreign_settings(self.objective) + ["rank", "dropout", "targets", "layers"] * (self.method == "full")
        return [flag(name) for name in names if getattr(self, name) != describe(TrainConfig)[name].default]

    @property
    def data_kind(self) -> DataKind:
        return "preference" if self.objective == "dpo" else "prompt" if self.objective == "grpo" else "supervised"

    def replace(self, **changes: Any) -> Self:
        """A new length, in steps or in epochs, takes the place of the old one in either."""
        if changes.get("steps") or changes.get("epochs"):
            changes = {"steps": None, "epochs": None, **changes}
        return super().replace(**changes)

    def with_absolute_paths(self) -> Self:
        """The same settings, but they hold in any working directory."""
        names = ("model", "val_data", "chat_template", "tools_file", "start_from")
        return self.replace(
            **{name: _absolute(getattr(self, name)) for name in names if getattr(self, name)},
            **{name: list(map(_absolute, getattr(self, name))) for name in ("data", "sample_image")},
            reward=[
                spec.replace(file, _absolute(file), 1) if (file := reward_file(spec)) else spec for spec in self.reward
            ],
        )

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return cls.from_dict(read_versioned(Path(path), FORMAT_VERSION), where=path)

    def save(self, path: str | Path) -> None:
        write_versioned(Path(path), legacy.stored_keys(self.to_dict()), FORMAT_VERSION)


def foreign_settings(objective: str) -> list[str]:
    """The settings that only other objectives read."""
    own = {"dpo": ["beta", *describe(DpoConfig)], "grpo": ["beta", *describe(GrpoConfig)]}
    kept = ["max_new_tokens", *own.get(objective, ())]  # it limits sample replies too
    return [name for name in dict.fromkeys(own["dpo"] + own["grpo"]) if name not in kept]


def reward_file(spec: str) -> str | None:
    """The Python file that a reward runs, or the schema that it reads."""
    kind, _, argument = spec.partition(":")
    if kind in ("regex", "length") or not argument:
        return None
    return argument if kind == "json" else spec.rpartition(":")[0]


def _absolute(name_or_path: str) -> str:
    path = Path(name_or_path).expanduser()
    return str(path.absolute()) if os.path.lexists(path) else name_or_path
