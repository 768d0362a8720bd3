"""Sweeps: Optuna proposes settings, each is tried in a short run, and runs that fall behind are cut short."""

import gc
import json
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from filelock import FileLock

from workbench.config.settings import Settings, describe, flag, setting
from workbench.config.train import TrainConfig
from workbench.errors import Damaged, Failure, InputError
from workbench.models import length_limit
from workbench.runs import queue
from workbench.runs.queue.device_lock import is_held
from workbench.runs.store.folder import Run
from workbench.runs.store.manage import format_number
from workbench.runs.studies.study import Study

if TYPE_CHECKING:
    from workbench.training.loop import Trainer

log = logging.getLogger(__name__)

DEFAULT_SPACE = ("lr=2e-5..2e-3", "rank=4,8,16,32")
_OF_THE_ADAPTER = ("rank", "alpha", "layers")
VARIABLE = tuple(name for name, described in describe(TrainConfig).items() if described.sweep)
HEADERS = ("Trial", "Settings", "Val loss", "Outcome")
_OUTCOMES = {"COMPLETE": "finished", "PRUNED": "pruned", "FAIL": "failed"}


@dataclass(frozen=True, kw_only=True)
class Search(Settings):
    title = "Search"

    vary: tuple[str, ...] = setting(
        (), f"A setting with its range or its choices. Default: {' and '.join(DEFAULT_SPACE)}.", free_text=True
    )
    trials: int = setting(12, "How many settings are tried.", least=1, most=10_000)
    trial_steps: int = setting(40, "Steps of each trial.", least=1)
    prune: bool = setting(True, "End a trial early when it is behind the median of those before it.")


@dataclass(frozen=True)
class Trial:
    number: int  # from 1
    settings: dict[str, Any]
    outcome: str  # finished, pruned, failed or unfinished
    val_loss: float | None
    note: str

    def cells(self) -> list[str]:
        """What stands under `HEADERS`."""
        outcome = f"{self.outcome}: {self.note}" if self.note else self.outcome
        return [str(self.number), _settings_text(self.settings), format_number(self.val_loss, ".4f"), outcome]


class Sweep(Study[Search]):
    kind, plan_type = "sweep", Search

    @classmethod
    def create(cls, base: TrainConfig, search: Search, name: str | None = None) -> Self:
        """`base` describes the full run. A trial is that run with other settings, in fewer steps."""
        length_limit(base)  # refuses a model or a length before anything is written
        has_new_adapter = base.method != "full" and not base.start_from
        search = search.replace(vary=search.vary or DEFAULT_SPACE[: None if has_new_adapter else 1])
        for text in search.vary:
            varied, values, _ = _parse(text)
            unused = {name for value in values for name in base.replace(**{varied: value}).unused()}
            if flag(varied) in unused or (base.start_from and varied in ("method", *_OF_THE_ADAPTER)):
                raise InputError("--vary", f"{varied} has no effect on this run", "Vary another setting.")
            if varied in base.objective_class.loss_scaled_by:
                what = f"{varied} scales {base.objective_class.title}'s loss, so trials can't be ranked"
                raise InputError("--vary", what, "Leave it out.")
        return cls._new(base, search, name)

    def extend(self, trials: int) -> None:
        self._save_plan(self.plan.replace(trials=trials))

    def state(self) -> str:
        if is_held(self.path / "sweep.lock"):
            return "running"
        if any(ticket.job == self.path for ticket in queue.tickets()):
            return "queued"
        ended = sum(trial.outcome != "unfinished" for trial in self.trials())
        return "finished" if ended >= self.plan.trials else "stopped"

    def submit(self) -> None:
        if self.state() == "stopped":
            queue.add(self.path)
            queue.wake()

    def stop(self) -> None:
        if not queue.cancel(self.path):
            (self.path / "stop").touch()

    def trials(self) -> list[Trial]:
        found = []
        for trial in self._open()[1].trials if (self.path / "optuna.log").exists() else ():
            outcome = _OUTCOMES.get(trial.state.name, "unfinished")
            folder = self.run_folder(trial.number + 1)
            status = Run(folder).status() if folder.is_dir() else None
            note = trial.user_attrs.get("error") or (status.message if status and status.state == "failed" else "")
            loss = trial.intermediate_values.get(trial.last_step) if trial.value is None else trial.value
            found.append(Trial(trial.number + 1, trial.params, outcome, loss, note))
        return found

    def best(self) -> Trial | None:
        finished = [trial for trial in self.trials() if trial.outcome == "finished"]
        return min(finished, key=lambda trial: trial.val_loss or 0, default=None)

    def best_config(self) -> TrainConfig:
        """The full run, with the settings of the best trial."""
        if not (best := self.best()):
            raise InputError(self.name, "has no finished trial yet", "Let it run on.")
        return self.base.replace(**best.settings)

    def search(self) -> None:
        """Run the remaining trials in this process, which holds the device. An interrupted trial goes on."""
        import optuna

        with FileLock(self.path / "sweep.lock"):
            (self.path / "stop").unlink(missing_ok=True)
            storage, study = self._open()
            while not (self.path / "stop").exists():
                trials = study.trials
                if trials and not trials[-1].state.is_finished():
                    study_id = storage.get_study_id_from_name(self.kind)
                    trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, trials[-1].number)
                    trial = optuna.Trial(study, trial_id)
                elif len(trials) < self.plan.trials:
                    # A seed for each trial, so that a resumed sweep proposes what an unbroken one would.
                    study.sampler = optuna.samplers.TPESampler(n_startup_trials=5, seed=self.base.seed + len(trials))
                    trial = study.ask()
                else:
                    break
                if not self._try(study, trial):
                    break
                gc.collect()  # frees the trial's model before the next one is loaded

    def _try(self, study: Any, trial: Any) -> bool:
        """Whether the trial came to an end, rather than being stopped."""
        from optuna.trial import TrialState

        from workbench.runs.train import train_holding_device

        def judge(trainer: "Trainer", metrics: dict[str, Any]) -> None:
            step = metrics["step"]
            if "val_loss" in metrics and step not in study.trials[trial.number].intermediate_values:
                trial.report(metrics["val_loss"], step)
            if "val_loss" in metrics and step < trainer.steps and self.plan.prune and trial.should_prune():
                trial.set_user_attr("pruned", True)
                trainer.stop("Pruned: it was behind the trials before it.")
            elif (self.path / "stop").exists():
                trainer.stop("Its sweep was stopped.")

        settings = {varied[0]: _suggest(trial, *varied) for varied in map(_parse, self.plan.vary)}
        log.info("Trial %d of %d: %s", trial.number + 1, self.plan.trials, _settings_text(settings))
        steps, folder = self.plan.trial_steps, self.run_folder(trial.number + 1)
        short = {"steps": steps, "eval_every": max(1, steps // 4), "keep_last": 1, "patience": None, "workers": 1}
        run = None
        try:
            run = Run.find(folder) if folder.is_dir() else Run.create(self.base.replace(**short, **settings), folder)
            if run.status().state != "finished" and not trial.user_attrs.get("pruned"):
                run.clear_stop()
                train_holding_device(run, [judge])
        except (InputError, Failure) as error:
            if run and isinstance(error, InputError):  # such as bad data, on which every trial would fail
                raise
            log.warning("Trial %d failed: %s", trial.number + 1, error)
            trial.set_user_attr("error", str(error))
            study.tell(trial, state=TrialState.FAIL)
            return True
        status = run.status()
        if trial.user_attrs.get("pruned"):
            study.tell(trial, state=TrialState.PRUNED)
        elif status.state != "finished":
            return False
        elif "val_loss" not in status.metrics:
            raise InputError("--val-fraction", "no row was left for validation", "Raise it, or give --val-data.")
        else:
            study.tell(trial, status.metrics["val_loss"])
        return True

    def _check_journal(self) -> None:
        """Optuna would meet a damaged line only later, and append to one that was cut short."""
        file = self.path / "optuna.log"
        *lines, last = file.read_bytes().split(b"\n") if file.exists() else [b""]
        if last and not is_held(self.path / "sweep.lock"):  # otherwise it is being written just now
            lines.append(last)
        try:
            for line in lines:
                json.loads(line)
        except ValueError:
            raise Damaged(file, "is damaged", "Restore it, or delete it to go through the trials again.") from None

    def _open(self) -> tuple[Any, Any]:
        import optuna
        from optuna.storages import journal

        self._check_journal()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        storage = optuna.storages.JournalStorage(journal.JournalFileBackend(str(self.path / "optuna.log")))
        pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=self.plan.trial_steps // 2)
        if not storage.get_all_studies():
            optuna.create_study(storage=storage, study_name=self.kind, direction="minimize", load_if_exists=True)
        return storage, optuna.load_study(study_name=self.kind, storage=storage, pruner=pruner)


def _settings_text(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value:{'.3g' if isinstance(value, float) else ''}}" for name, value in settings.items())


def _parse(text: str) -> tuple[str, list[Any], bool]:
    """A setting's name, its values, and whether these are the two ends of a range."""
    name, _, given = (part.strip() for part in text.partition("="))
    name = name.lstrip("-").replace("-", "_")
    if name not in VARIABLE:
        raise InputError("--vary", f"{name!r} can't be varied", f"Choose from {', '.join(VARIABLE)}.")
    described, is_range = describe(TrainConfig)[name], ".." in given
    words = [word.strip() for word in given.split(".." if is_range else ",")]
    values = [described.parse(None if word == "none" else word) for word in words if word]
    numbers = len(values) == 2 and None not in values and not described.choices
    if not values or (is_range and not (numbers and values[0] < values[1])):
        raise InputError("--vary", f"{text!r} is not a range or list", f"Write it like {' or '.join(DEFAULT_SPACE)}.")
    return name, values, is_range


def _suggest(trial: Any, name: str, values: list[Any], is_range: bool) -> Any:
    if not is_range:
        return trial.suggest_categorical(name, values)
    low, high = values
    suggest = trial.suggest_int if isinstance(low, int) else trial.suggest_float
    return suggest(name, low, high, log=0 < 10 * low <= high)
