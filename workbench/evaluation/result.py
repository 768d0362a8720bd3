"""What an evaluation finds. "base" is whatever the tuned model is compared with."""

from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

from workbench import legacy


class Metric(NamedTuple):
    label: str
    share: bool  # from 0 to 1, and more is better; otherwise less is better
    of_reply: bool = False  # judges what the model writes itself


METRICS = {
    "loss": Metric("Loss", False),
    "perplexity": Metric("Perplexity", False),
    "token_accuracy": Metric("Token accuracy", True),
    "preferred": Metric("Chosen answer likelier", True),
    "exact_match": Metric("Exact match", True, True),
    "final_number": Metric("Final number", True, True),
    "valid_json": Metric("Valid JSON", True, True),
    "tool_name": Metric("Tool name right", True, True),
    "tool_arguments": Metric("Tool name and arguments right", True, True),
    "no_needless_call": Metric("No needless tool call", True, True),
    "general_loss": Metric("Loss on general text", False),
}


@dataclass
class Outcome:
    """One model on one case. A score is a sum and its count, so that losses add up over tokens."""

    scores: dict[str, tuple[float, int]]
    reply: str | None = None
    cut_off: bool = False

    @property
    def loss(self) -> float:
        total, count = self.scores["loss"]
        return total / count

    @property
    def checks(self) -> dict[str, bool]:
        return {name: bool(total) for name, (total, _) in self.scores.items() if METRICS[name].of_reply}


@legacy.old_fields
@dataclass(frozen=True)
class Pair:
    where: str
    question: str
    reference: str
    base: Outcome
    tuned: Outcome
    seen: bool  # in the training data
    images: list[str]

    @property
    def gain(self) -> tuple[int, float]:
        """By checks passed, and then by loss."""
        return sum(self.tuned.checks.values()) - sum(self.base.checks.values()), self.base.loss - self.tuned.loss


@dataclass(frozen=True)
class Measurement:
    base: float
    tuned: float
    interval: tuple[float, float] | None  # 95%, of tuned minus base
    count: int  # of the cases that the metric applies to

    @property
    def difference(self) -> float:
        return self.tuned - self.base


@legacy.old_fields
@dataclass(frozen=True)
class Evaluation:
    base: str
    tuned: str
    data: str
    metrics: dict[str, Measurement]
    warnings: list[str]
    pairs: list[Pair]
    created: float  # seconds since the epoch
    weights: str  # the fingerprint of the tuned weights
    against_base: bool

    def most_improved(self) -> list[Pair]:
        return sorted((pair for pair in self.pairs if pair.gain > (0, 0)), key=lambda pair: pair.gain, reverse=True)

    def most_worsened(self) -> list[Pair]:
        return sorted((pair for pair in self.pairs if pair.gain < (0, 0)), key=lambda pair: pair.gain)

    def summary(self) -> dict[str, Any]:
        """The metrics by model, for scripts."""
        return {
            "base": {name: measurement.base for name, measurement in self.metrics.items()},
            "tuned": {name: measurement.tuned for name, measurement in self.metrics.items()},
            "difference": {
                name: {"value": measurement.difference, "interval": measurement.interval, "count": measurement.count}
                for name, measurement in self.metrics.items()
            },
            "models": {"base": self.base, "tuned": self.tuned},
            "data": self.data,
            "warnings": self.warnings,
        }

    def to_dict(self) -> dict[str, Any]:
        content = legacy.stored_keys(asdict(self))
        return content | {"pairs": [legacy.stored_keys(pair) for pair in content["pairs"]]}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        content = legacy.current_keys(content)
        metrics = {name: Measurement(**measurement) for name, measurement in content["metrics"].items()}
        pairs = [
            Pair(**pair | {side: Outcome(**pair[side]) for side in ("base", "tuned")}) for pair in content["pairs"]
        ]
        return replace(cls(**content), metrics=metrics, pairs=pairs)
