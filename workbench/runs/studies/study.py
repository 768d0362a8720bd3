"""What comparisons and sweeps share: a folder with a plan, the settings it varies, and its runs."""

import functools
import itertools
import shutil
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from workbench.config.settings import Settings
from workbench.config.train import TrainConfig
from workbench.errors import InputError
from workbench.paths import home
from workbench.runs import queue
from workbench.runs.store import manage
from workbench.runs.store.folder import Run, check_name
from workbench.storage import read_versioned, write_versioned

FORMAT_VERSION = 1
Plan = TypeVar("Plan", bound=Settings)


class Study(Generic[Plan]):
    """Its runs are ordinary ones, and are listed with all others."""

    kind: ClassVar[str]
    plan_type: ClassVar[type[Any]]

    def __init__(self, path: Path) -> None:
        self.path, self.name = path.resolve(), path.name

    @classmethod
    def create(cls, base: TrainConfig, plan: Plan, name: str | None = None, /) -> Self:
        raise NotImplementedError

    @classmethod
    def find(cls, name: str) -> Self:
        for study in cls.all():
            if name == study.name:
                return study
        raise InputError(name, f"is no {cls.kind}", "Give a name that `workbench runs` lists.")

    @classmethod
    def all(cls) -> list[Self]:
        """Newest first."""
        files = sorted(cls.root().glob(f"*/{cls.kind}.json"), key=lambda file: file.stat().st_mtime, reverse=True)
        return [cls(file.parent) for file in files]

    @classmethod
    def root(cls) -> Path:
        return home().resolve() / f"{cls.kind}s"

    @functools.cached_property
    def plan(self) -> Plan:
        file = self.path / f"{self.kind}.json"
        return self.plan_type.from_dict(read_versioned(file, FORMAT_VERSION), where=file)

    @functools.cached_property
    def base(self) -> TrainConfig:
        return TrainConfig.load(self.path / "base.json")

    def state(self) -> str:
        """One of queued, running, stopped and finished."""
        raise NotImplementedError

    def submit(self) -> None:
        """Do what is left to do, through the queue."""
        raise NotImplementedError

    def stop(self) -> None:
        raise NotImplementedError

    def delete(self) -> None:
        if (state := self.state()) in queue.ACTIVE:
            raise InputError(self.name, f"is {state}", "Stop it first.")
        manage.delete([Run.find(run.path) for run in self.runs()])
        shutil.rmtree(self.path)

    def runs(self) -> list[Run]:
        return [Run(status.parent) for status in self.path.glob("runs/*/status.json")]

    def run_folder(self, label: object) -> Path:
        return self.path / "runs" / f"{self.name}-{label}"

    def _save_plan(self, plan: Plan) -> None:
        write_versioned(self.path / f"{self.kind}.json", plan.to_dict(), FORMAT_VERSION)
        self.plan = plan

    @classmethod
    def _new(cls, base: TrainConfig, plan: Plan, name: str | None) -> Self:
        if not base.data:
            raise InputError("--data", "no data was given", "Give a file, a folder or a dataset's name.")
        if not base.val_examples or (base.val_fraction == 0 and not base.val_data):
            what = f"a {cls.kind} is judged by validation loss, and these settings validate nothing"
            raise InputError("--val-fraction", what, "Keep it and --val-examples above 0, or give --val-data.")
        names = (f"{cls.kind}-{number}" for number in itertools.count(1))
        name = name or next(free for free in names if not (cls.root() / free).exists())
        check_name(name)
        study = cls(cls.root() / name)
        try:
            study.path.mkdir(parents=True)
        except FileExistsError:
            raise InputError(name, f"is the name of another {cls.kind}", "Choose another name.") from None
        base.with_absolute_paths().save(study.path / "base.json")
        study._save_plan(plan)
        return study
