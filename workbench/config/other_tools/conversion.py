"""Another tool's config on its way to ours. Each key is carried over, known to be harmless, or named."""

import fnmatch
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench.config.settings import describe
from workbench.config.train import TrainConfig
from workbench.errors import InputError

_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}
_TRAINS_PROMPTS = "only replies are trained here"
_REASONS = {
    "adapter_path": "give the run's folder when you start it",
    "output_dir": "give the run's folder when you start it",
    "template": "the model's own chat template is used",
    "chat_template": "the model's own chat template is used",
    "train_on_inputs": _TRAINS_PROMPTS,
    "train_on_prompt": _TRAINS_PROMPTS,
    "trust_remote_code": "`workbench trust MODEL` allows a model's own code",
    "warmup_ratio": "warm-up takes 5% of the run, unless its steps are given",
}


class Conversion:
    """Holds the keys that have not been dealt with yet. Those of nested mappings are dotted: `lora_parameters.rank`."""

    def __init__(self, values: Mapping[str, Any], path: Path, tool: str, local_files: bool) -> None:
        self.path, self.local_files, self._tool = path, local_files, tool
        self.settings: dict[str, Any] = {}
        self._remaining = dict(_flattened(values))
        self._notices: list[str] = []

    def take(self, key: str, default: Any = None) -> Any:
        return self._remaining.pop(key, default)

    def take_switch(self, key: str) -> bool:
        return str(self.take(key)).lower() in ("true", "yes", "on")

    def take_number(self, key: str, default: float = 0) -> float:
        value = self.take(key, default)
        try:
            if math.isfinite(float(value)):
                return float(value)
        except (TypeError, ValueError):
            pass
        raise InputError(self.path, f"{key} is {value!r}, which is not a number", "Repair the file.")

    def take_names(self, key: str) -> list[str]:
        """A list, or names with commas between them."""
        value = self.take(key, [])
        return [str(name).strip() for name in (value if isinstance(value, list) else str(value).split(","))]

    def take_list(self, key: str) -> list[str]:
        """The prefix of the keys of each mapping in a list, such as `datasets.0`."""
        entries = (name.removeprefix(f"{key}.") for name in self._remaining if name.startswith(f"{key}."))
        return list(dict.fromkeys(f"{key}.{entry.partition('.')[0]}" for entry in entries))

    def give(self, setting: str, value: Any, key: str) -> None:
        """Set one of our settings from their `key`."""
        try:
            self.settings[setting] = describe(TrainConfig)[setting].parse(value)
        except InputError as error:
            self.leave(key, f"{error.what} as {setting}")

    def copy(self, **keys: str) -> None:
        """Carry over the keys that mean the same here, given as ours=theirs."""
        for setting, key in keys.items():
            if key in self._remaining:
                self.give(setting, self.take(key), key)

    def choose(self, setting: str, key: str, choices: Mapping[str, str]) -> None:
        """Carry over a choice that decides what is learnt. One that has no counterpart refuses the whole config."""
        if (value := self.take(key)) is None:
            return
        if choices.get(str(value)) not in describe(TrainConfig)[setting].choices:
            raise InputError(self.path, f"{key}: {value} is not offered here", f"Use one of {', '.join(choices)}.")
        self.settings[setting] = choices[value]

    def column(self, field: str, key: str) -> None:
        if (name := self.take(key)) is not None:
            self.settings["columns"] = list(dict.fromkeys([*self.settings.get("columns", ()), f"{field}={name}"]))

    def leave(self, key: str, reason: str = "") -> None:
        self._remaining.pop(key, None)
        self._notices.append(f"{self._tool}'s {key} is not carried over" + (f": {reason}." if reason else "."))

    def optimizer(self, key: str) -> None:
        if str(self.take(key, "adamw")).lower() not in ("adam", "adamw", "adamw_torch", "adamw_torch_fused"):
            self.leave(key, "the optimizer is AdamW in float32")

    def transformers_arguments(self, micro_batch: str, epochs: str, schedule: str, optimizer: str) -> None:
        """The keys that tools take from transformers' `TrainingArguments`. Four of them have different names."""
        self.copy(lr="learning_rate", seed="seed", weight_decay="weight_decay", max_grad_norm="max_grad_norm")
        self.copy(epochs=epochs, warmup_steps="warmup_steps", eval_every="eval_steps", save_every="save_steps")
        self.copy(keep_last="save_total_limit")
        if (steps := self.take_number("max_steps")) > 0:  # it wins over the epochs
            self.settings.pop("epochs", None)
            self.give("steps", steps, "max_steps")
            if "warmup_ratio" in self._remaining and not self.settings.get("warmup_steps"):
                self.give("warmup_steps", math.ceil(steps * self.take_number("warmup_ratio")), "warmup_ratio")
        if {micro_batch, "gradient_accumulation_steps"} & self._remaining.keys():
            examples = self.take_number(micro_batch, 1) * self.take_number("gradient_accumulation_steps", 1)
            self.give("batch_size", examples, micro_batch)
        if name := self.take(schedule):
            self.give("schedule", _SCHEDULES.get(str(name), name), schedule)
        self.optimizer(optimizer)

    def finish(self, harmless: Sequence[str]) -> tuple[TrainConfig, list[str]]:
        """The config, and a notice for each key that it lacks. A switch that is off asks for nothing."""
        for key, value in list(self._remaining.items()):
            if str(value).lower() != "false" and not any(fnmatch.fnmatchcase(key, pattern) for pattern in harmless):
                self.leave(key, _REASONS.get(key, ""))
        return TrainConfig.from_dict(self.settings, where=self.path), self._notices


def _flattened(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, list) and value and all(isinstance(entry, dict) for entry in value):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value not in (None, "", "~", "null", []):
            yield f"{prefix}{key}", value
