"""Everything that describes a run: the common settings, joined with those of each registered objective."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from workbench import legacy
from workbench.config.common import CommonConfig
from workbench.config.data import DataKind
from workbench.config.settings import Setting, describe, flag, setting
from workbench.errors import InputError
from workbench.storage import read_versioned, write_versioned
from workbench.training.objectives import OBJECTIVES
from workbench.training.objectives.base import Objective, Workload

FORMAT_VERSION = 1


def _objectives_groups() -> list[type[CommonConfig]]:
    """Each objective's group of settings, less those that another one extends: Python refuses such bases."""
    groups = list(dict.fromkeys(objective.settings for objective in reversed(OBJECTIVES.values())))
    return [group for group in groups if not any(group in other.__mro__[1:] for other in groups)]


def _objective_help() -> str:
    *sources, last = (f"from {objective.learns_from} ({objective.title})" for objective in OBJECTIVES.values())
    return f"Learn {', '.join(sources)} or {last}."


@legacy.old_fields
@dataclass(frozen=True, kw_only=True)
class TrainConfig(*_objectives_groups(), CommonConfig):  # type: ignore[misc]
    """A setting whose default is None is chosen when the run starts, and then stands in the run's `config.json`."""

    title = "Training"

    objective: str = setting("sft", _objective_help(), choices=tuple(OBJECTIVES))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.curriculum_length and self.data_kind != "supervised":
            raise InputError("--curriculum-length", "is for plain text", "Drop it, or use --objective sft.")
        if self.reward and "reward" in foreign_settings(self.objective):
            raise InputError("--reward", f"{self.objective_class.title} uses no rewards", "Add --objective grpo.")
        self.objective_class.check_settings(self)

    @property
    def objective_class(self) -> type[Objective]:
        """The class that `objective` names. Its attributes describe the objective."""
        return OBJECTIVES[self.objective]

    @property
    def workload(self) -> Workload:
        """What a step of the objective costs under these settings."""
        return self.objective_class.workload(self)

    @property
    def data_kind(self) -> DataKind:
        """The kind of rows that the objective trains on."""
        return self.objective_class.data_kind

    def unused(self) -> list[str]:
        """The flags that were set, though only another objective or method reads them."""
        settings, names = describe(TrainConfig), foreign_settings(self.objective)
        if self.method == "full":
            names += [name for name, setting in settings.items() if setting.adapter_only]
        return [flag(name) for name in names if getattr(self, name) != settings[name].default]

    def replace(self, **changes: Any) -> Self:
        """A copy with these changes. A new length, in steps or in epochs, takes the place of the old one in either."""
        if changes.get("steps") or changes.get("epochs"):
            changes = {"steps": None, "epochs": None, **changes}
        return super().replace(**changes)

    def with_absolute_paths(self) -> Self:
        """The same settings, but they hold in any working directory."""
        changes: dict[str, Any] = {}
        for name, described in describe(TrainConfig).items():
            if described.path and (value := getattr(self, name)):
                texts = [_with_absolute_path(described, text) for text in described.each(value)]
                changes[name] = texts if described.repeated else texts[0]
        return self.replace(**changes)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a file that `save` wrote, such as a run's `config.json`."""
        return cls.from_dict(read_versioned(Path(path), FORMAT_VERSION), where=path)

    def save(self, path: str | Path) -> None:
        """Write all settings as JSON."""
        write_versioned(Path(path), legacy.stored_keys(self.to_dict()), FORMAT_VERSION)


def foreign_settings(objective: str) -> list[str]:
    """The settings that only other objectives read."""
    read = describe(OBJECTIVES[objective].settings if objective in OBJECTIVES else CommonConfig)
    return [name for name in describe(TrainConfig) if name not in read]


def _with_absolute_path(setting: Setting, text: str) -> str:
    """What names no existing file is left alone: it may be a Hub id, or the name of a run or a dataset."""
    file = setting.path_in(text)
    if not (file and os.path.lexists(path := Path(file).expanduser())):
        return text
    return text.replace(file, str(path.absolute()), 1)
