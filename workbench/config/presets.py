"""Starting points for a run. Each is a few ordinary settings, laid over the defaults."""

from collections.abc import Mapping
from typing import Any

from workbench.config.settings import describe
from workbench.config.train import TrainConfig
from workbench.training.objectives import OBJECTIVES

_LENGTH = ("steps", "epochs")
PRESETS: dict[str, dict[str, Any]] = {
    "Quick: 30 steps, to see that it works": {"steps": 30, "lr": 5e-4},
    "Standard: one pass over the data": {},
    "Thorough: up to three passes, larger adapter": {"epochs": 3, "rank": 32, "patience": 3},
    "Long logs: 16k tokens, 4-bit model": {"bits": 4, "max_length": 16384, "batch_size": 2},
}
for _objective in OBJECTIVES.values():
    if _objective.name != "sft":  # the presets above are its own
        _presets = _objective.presets or {f"{_objective.learns_from.capitalize()} ({_objective.title})": {}}
        PRESETS |= {label: {"objective": _objective.name, **values} for label, values in _presets.items()}


def apply_preset(name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Undo the preset that `values` hold, and lay this one over them. Settings of the user's own stay."""
    undone = {*_LENGTH, "objective"}
    for preset in PRESETS.values():
        # A preset whose length was changed has still left its other settings.
        if all(values.get(key) == value for key, value in preset.items() if key not in _LENGTH):
            undone |= preset.keys()
    if values.get("objective", "sft") != PRESETS[name].get("objective", "sft"):
        undone.add("lr")  # one objective's rate would ruin another's run
    return {key: value for key, value in values.items() if key not in undone} | PRESETS[name]


def preset_of(values: Mapping[str, Any]) -> str | None:
    """The fullest preset that these checked settings agree with, in its own settings, the length and the objective."""
    defaults = {name: describe(TrainConfig)[name].default for name in ("steps", "epochs", "objective")}
    for name, preset in sorted(PRESETS.items(), key=lambda item: -len(item[1])):
        if all(values.get(key, defaults.get(key)) == value for key, value in (defaults | preset).items()):
            return name
    return None
