"""Presets, applied to settings as they stand in a form."""

from contextlib import suppress

from tabs.components.page import Values
from workbench.config.presets import PRESETS, apply_preset
from workbench.config.settings import describe
from workbench.config.train import TrainConfig
from workbench.errors import InputError


def parsed(values: Values) -> Values:
    """Typed values as what they mean, as far as they mean anything."""
    result = dict(values)
    for name in values.keys() & describe(TrainConfig).keys():
        with suppress(InputError):
            result[name] = describe(TrainConfig)[name].parse(values[name])
    return result


def rate_for(objective: str, typed: str) -> str:
    """The text for the learning rate's field. A rate that came from another objective's preset doesn't stay."""
    rate = parsed({"lr": typed})["lr"]
    sources = {preset.get("objective", "sft") for preset in PRESETS.values() if rate and preset.get("lr") == rate}
    return "" if sources and objective not in sources else typed


def for_objective(values: Values, objective: str) -> Values:
    """With the objective's first preset, unless the Train form has already had these settings for that objective."""
    if "steps" in values and values.get("objective", "sft") == objective:
        return values
    first = next(name for name, preset in PRESETS.items() if preset.get("objective", "sft") == objective)
    return {"steps": None} | apply_preset(first, parsed(values)) | {"lr": PRESETS[first].get("lr")}
