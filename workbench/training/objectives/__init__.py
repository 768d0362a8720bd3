"""What training minimizes. Each objective is one file, which describes it, and one line in `_REGISTERED`.

`TrainConfig` is put together from these classes, so an objective's file can't import `workbench.config.train`. Its
own group of settings, which extends `CommonConfig`, holds all that it reads.
"""

import pkgutil

from workbench.training.objectives.base import Objective

# Each is FILE.CLASS in this folder. The first that trains on a kind of rows is the usual one for it.
_REGISTERED = (
    "sft.Sft",
    "dpo.Dpo",
    "grpo.Grpo",
    "kto.Kto",
    "distill.Distill",
)
_CLASSES = [pkgutil.resolve_name(f"{__name__}.{entry.replace('.', ':')}") for entry in _REGISTERED]
OBJECTIVES: dict[str, type[Objective]] = {objective.name: objective for objective in _CLASSES}


def objective_for(data_kind: str) -> type[Objective]:
    """The usual objective for a kind of rows."""
    return next(objective for objective in OBJECTIVES.values() if objective.data_kind == data_kind)
