"""What is minimized: a sum of terms, one for each example, each a function of its tokens' log-probabilities."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from workbench import legacy
from workbench.config.common import CommonConfig
from workbench.config.data import DataKind
from workbench.config.engine import EngineConfig
from workbench.data.examples import Example
from workbench.data.packing import Pack
from workbench.engines.protocol import Arrays, Weights
from workbench.training.batch import Batch

if TYPE_CHECKING:
    from workbench.training.data import TrainingData
    from workbench.training.loop import Trainer


@legacy.old_fields
@dataclass(frozen=True)
class Term:
    """One example's part of a step's loss and metrics. Parts are summed, so each is already divided by the step's size.

    `weights` is minus the derivative of `loss` by the log-probabilities: for each sequence a number, or one for each
    trained token. `check_gradient` tests that it is.
    """

    loss: float
    weights: Sequence[np.ndarray | float]
    metrics: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Workload:
    """What an objective costs beyond one pass over each example. The fit check and the schedule read it."""

    sequences: int = 1  # that are trained for each example of the data
    new_tokens: int = 0  # that are generated after an example, at most
    max_prompt_length: int | None = None  # if examples are to be shorter than what leaves room for those
    tool_tokens: int = 0  # that an environment may add: its tools, their results and the later turns
    updates: int = 1  # optimizer steps on each batch
    needs_reference: bool = False  # the starting model is scored during the run: a second copy in full fine-tuning
    second_model: EngineConfig | None = None  # a frozen one that is loaded beside the trained one
    needs_data: bool = True  # False if an environment can make the prompts

    def longest(self, example: int, limit: int) -> int:
        """The most tokens that an example of this length can grow to."""
        return max(example, min(limit, example + self.new_tokens + self.tool_tokens))


@legacy.old_attribute("metric_names", "figures")
class Objective:
    """Subclass this and write `term`. That is all that `train(objective=...)` needs.

    To offer it as `--objective NAME`, also describe it in the attributes below, and register it in `__init__.py`.
    """

    # The description, which the config, the form, the fit check, sweeps and reports read from the class.
    name: ClassVar[str]  # for `--objective`
    title: ClassVar[str]  # in messages and reports
    learns_from: ClassVar[str]  # completes "Learn from ...", in the help
    settings: ClassVar[type[CommonConfig]] = CommonConfig  # a subclass that adds the objective's own settings
    data_kind: ClassVar[DataKind] = "supervised"
    adapter_lr: ClassVar[float] = 2e-4  # the default learning rates
    full_lr: ClassVar[float] = 2e-5
    defaults: ClassVar[Mapping[str, Any]] = {}  # for other settings that are left at None
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}  # the Train tab's starting points, by their labels
    loss_scaled_by: ClassVar[tuple[str, ...]] = ()  # settings that a sweep can't vary, as losses wouldn't compare
    headline: ClassVar[str] = "loss"  # the metric that shows a run's progress
    charts: ClassVar[Mapping[str, Mapping[str, str]]] = {}  # {title: {curve: metric}}; others get one for each metric

    # How the loop treats an instance.
    metric_names: tuple[str, ...] = ()  # those in each `Term.metrics`, which are summed and recorded for each step
    linear = False  # the weights don't depend on the log-probabilities, so the backward pass needn't wait for them
    whole = True  # a term needs all of its example's sequences at once
    updates = 1  # optimizer steps on each prepared batch

    def __init__(self, config: Any = None, data: "TrainingData | None" = None) -> None:
        """A registered objective is given the run's settings and its data, before the model is loaded."""
        self.config = config

    @classmethod
    def check_settings(cls, config: Any) -> None:
        """Raise `InputError` for settings that this objective can't train with."""

    @classmethod
    def workload(cls, config: Any) -> Workload:
        """What a step costs under these settings."""
        return Workload(updates=cls.updates)

    def term(self, example: Example, logprobs: list[np.ndarray], batch: Batch) -> Term:
        """`logprobs` has an array for each of the example's sequences, with a value for each trained token."""
        raise NotImplementedError

    def on_model_loaded(self, trainer: "Trainer") -> None:
        """Called once, before any batch."""

    def preview(self, batches: Iterable[Batch]) -> None:
        """See the first epoch's batches while the model is still as it was at the start."""

    def prepare(self, batch: Batch, step: int) -> Batch:
        """Do what needs the model before the update. May return other examples than it was given."""
        return batch

    def validate(self, batch: Batch) -> dict[str, float]:
        """The loss and the metrics of held-out examples."""
        batch = self.prepare(batch, 0)
        logprobs = batch.over_packs(lambda packs: [batch.engine.score(pack).logprobs for pack in packs])
        return self.totals(batch, logprobs)

    def latest_rollouts(self) -> list[dict[str, Any]]:
        """What the model wrote for the last batch, for `Run.rollouts`."""
        return []

    def state(self) -> Arrays:
        """What a checkpoint must hold for the objective to go on exactly."""
        return {}

    def load_state(self, state: Arrays) -> None:
        """Go on from a `state`."""

    def weights(self, batch: Batch, pack: Pack) -> Weights:
        """What the engine needs for the backward pass over one pack."""
        weigh = partial(self._weigh, batch, pack)
        return weigh(np.zeros(len(pack.target_nodes))) if self.linear else weigh

    def totals(self, batch: Batch, logprobs: Sequence[np.ndarray]) -> dict[str, float]:
        """The loss and the metrics, summed over all ranks, from the log-probabilities of each of this rank's packs."""
        sums = np.zeros(1 + len(self.metric_names))
        for pack, values in zip(batch.packs, logprobs, strict=True):
            for example, found in by_example(pack, values):
                term = self._quiet_term(example, found, batch)
                sums += [term.loss, *(term.metrics[name] for name in self.metric_names)]
        summed = batch.engine.sum_over_workers(sums).round(12)  # so that ten tenths make exactly one
        return dict(zip(("loss", *self.metric_names), summed.tolist(), strict=True))

    def _weigh(self, batch: Batch, pack: Pack, logprobs: np.ndarray) -> np.ndarray:
        weights: list[np.ndarray | float] = []
        for example, found in by_example(pack, logprobs):
            if any(np.isnan(values).any() for values in found):  # it lies in a piece that the engine has yet to reach
                weights += [0.0] * len(found)
            else:
                weights += self._quiet_term(example, found, batch).weights
        return pack.collect(weights)

    def _quiet_term(self, example: Example, logprobs: list[np.ndarray], batch: Batch) -> Term:
        with np.errstate(over="ignore", invalid="ignore"):  # the loop reports a loss that is not finite
            return self.term(example, logprobs, batch)


def by_example(pack: Pack, logprobs: np.ndarray) -> Iterator[tuple[Example, list[np.ndarray]]]:
    """Each of the pack's examples, with the log-probabilities of each of its sequences."""
    by_sequence = iter(pack.spread(np.asarray(logprobs, np.float64)))
    for example in pack.examples:
        yield example, [next(by_sequence) for _ in example.sequences]


def score_examples(batch: Batch, reference: bool) -> dict[Example, list[np.ndarray]]:
    """The log-probabilities of this rank's examples, under the model as it is or under its `reference`."""

    def score(packs: list[Pack]) -> dict[Example, list[np.ndarray]]:
        return dict(pair for pack in packs for pair in by_example(pack, batch.engine.score(pack, reference).logprobs))

    return batch.over_packs(score)


def sigmoid(x: float) -> float:
    """1 / (1 + exp(-x)), without overflow."""
    return float(np.exp(-np.logaddexp(0, -x)))
