"""Fine-tune Workbench: from your own data to a tuned language model. See docs/python-api.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench.api import resume, train
    from workbench.config.train import TrainConfig
    from workbench.data.examples import Example, TokenSequence
    from workbench.errors import Failure, InputError
    from workbench.evaluation.evaluate import evaluate
    from workbench.inference.session import Chat
    from workbench.runs.store.folder import Run
    from workbench.training.batch import Batch
    from workbench.training.gradient_check import check_gradient
    from workbench.training.loop import Trainer
    from workbench.training.objectives.base import Objective, Term

__version__ = "0.2.0"
__all__ = [
    "Batch",
    "Chat",
    "Example",
    "Failure",
    "InputError",
    "Objective",
    "Run",
    "Term",
    "TokenSequence",
    "TrainConfig",
    "Trainer",
    "check_gradient",
    "evaluate",
    "resume",
    "train",
]
# Each name is imported on first use, so that a command loads only what it needs.
_MODULES = {
    "api": ("resume", "train"),
    "inference.session": ("Chat",),
    "config.train": ("TrainConfig",),
    "data.examples": ("Example", "TokenSequence"),
    "errors": ("Failure", "InputError"),
    "evaluation.evaluate": ("evaluate",),
    "runs.store.folder": ("Run",),
    "training.batch": ("Batch",),
    "training.gradient_check": ("check_gradient",),
    "training.loop": ("Trainer",),
    "training.objectives.base": ("Objective", "Term"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"workbench.{module}"), name)
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")
