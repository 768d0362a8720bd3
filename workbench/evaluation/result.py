"""What an evaluation finds. "base" is whatever the tuned model is compared with."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from workbench import legacy
from workbench.data.quality.labels import plain_label
from workbench.evaluation.labels import Confusion
from workbench.replies.answers import as_message

Side = Literal["base", "tuned"]
SIDES: tuple[Side, Side] = ("base", "tuned")
_FEWEST_ALIKE = 3


class Metric(NamedTuple):
    label: str
    share: bool  # from 0 to 1, and more is better
    of_reply: bool = False  # a check that the model's own reply passes or fails
    rises: bool = False  # more is better, although it is not a share


METRICS = {
    "loss": Metric("Loss", False),
    "perplexity": Metric("Perplexity", False),
    "token_accuracy": Metric("Token accuracy", True),
    "preferred": Metric("Chosen answer likelier", True),
    "exact_match": Metric("Exact match", True, True),
    "contains_answer": Metric("Contains the answer", True, True),
    "accuracy": Metric("Accuracy", True, True),
    "macro_f1": Metric("Macro F1", True),
    "final_number": Metric("Final number", True, True),
    "valid_json": Metric("Valid JSON", True, True),
    "call_parses": Metric("Call parses", True, True),
    "valid_call": Metric("Call fits its schema", True, True),
    "tool_name": Metric("Tool name right", True, True),
    "tool_arguments": Metric("Tool name and arguments right", True, True),
    "edit_applies": Metric("Edit applies", True, True),
    "no_loop": Metric("No loop", True, True),
    "no_needless_call": Metric("No needless tool call", True, True),
    "win_rate": Metric("Win rate (model-judged)", True),
    "general_loss": Metric("Loss on general text", False),
}


@dataclass
class Outcome:
    """One model on one case. A score is a sum and its count, so that losses add up over tokens."""

    scores: dict[str, tuple[float, int]]
    reply: str | None = None
    cut_off: bool = False
    arguments: dict[str, bool] = field(default_factory=dict)  # of the reference's first call: which were right

    @property
    def loss(self) -> float:
        total, count = self.scores["loss"]
        return total / count

    @property
    def checks(self) -> dict[str, bool]:
        return {name: bool(total) for name, (total, _) in self.scores.items() if METRICS[name].of_reply}


@dataclass(frozen=True)
class Judgement:
    """A judge's view of one case. A side wins only if it is preferred in both orders."""

    winner: Literal["base", "tuned", "tie"]
    reasons: list[str]  # one for each order


@legacy.old_fields
@dataclass(frozen=True)
class Pair:
    """Both models on one case."""

    where: str
    question: str
    reference: str
    base: Outcome
    tuned: Outcome
    seen: bool  # in the training data
    images: list[str]
    judgement: Judgement | None = None
    tool: str = ""  # that the reference calls first

    @property
    def gain(self) -> tuple[int, float]:
        """By checks passed and the judge's vote, and then by loss."""
        passed = sum(self.tuned.checks.values()) - sum(self.base.checks.values())
        vote = {"tuned": 1, "tie": 0, "base": -1}[self.judgement.winner] if self.judgement else 0
        return passed + vote, self.base.loss - self.tuned.loss


@dataclass(frozen=True)
class Measurement:
    """One metric of both models."""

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
    """The result of `evaluate`: the metrics of both models, and each case that was measured."""

    base: str
    tuned: str
    data: str
    metrics: dict[str, Measurement]
    warnings: list[str]
    pairs: list[Pair]
    created: float  # seconds since the epoch
    weights: str  # the fingerprint of the tuned weights
    against_base: bool
    labels: list[str] = field(default_factory=list)  # the classes, where the data is a classifier's
    judge: str | None = None
    benchmark_metrics: dict[str, Metric] = field(default_factory=dict)  # describes those of `metrics` from a benchmark

    def metric(self, name: str) -> Metric:
        return self.benchmark_metrics.get(name) or METRICS[name]

    def only_answer(self, side: Side) -> str | None:
        """The reply, if the model gave the same one to cases that have different answers."""
        replies = [getattr(pair, side).reply for pair in self.pairs]
        if len(replies) < _FEWEST_ALIKE or None in replies or len({pair.reference for pair in self.pairs}) < 2:
            return None
        answers = {json.dumps([plain_label(reply), as_message(reply).get("tool_calls")]) for reply in replies}
        return str(as_message(replies[0])["content"] or replies[0]) if len(answers) == 1 else None

    def confusion(self, side: Side) -> Confusion:
        replies = [getattr(pair, side).reply or "" for pair in self.pairs]
        return Confusion.of(self.labels, [pair.reference for pair in self.pairs], replies)

    def by_tool(self) -> dict[str, dict[str, dict[str, float]]]:
        """For each tool that references call, and each check or argument: both models' shares, and the count."""
        results: dict[str, dict[str, list[tuple[bool, bool]]]] = {}
        for pair in sorted((pair for pair in self.pairs if pair.tool), key=lambda pair: pair.tool):
            base, tuned = (
                {name: passed for name, passed in outcome.checks.items() if name != "exact_match"}
                | {f"argument {name}": right for name, right in outcome.arguments.items()}
                for outcome in (pair.base, pair.tuned)
            )
            for name in (name for name in tuned if name in base):
                results.setdefault(pair.tool, {}).setdefault(name, []).append((base[name], tuned[name]))

        def shares(passes: list[tuple[bool, bool]]) -> dict[str, float]:
            base, tuned = (sum(side) / len(passes) for side in zip(*passes, strict=True))
            return {"base": base, "tuned": tuned, "count": len(passes)}

        return {tool: {name: shares(passes) for name, passes in checks.items()} for tool, checks in results.items()}

    def votes(self) -> dict[str, int]:
        winners = [pair.judgement.winner for pair in self.pairs if pair.judgement]
        return {winner: winners.count(winner) for winner in ("tuned", "tie", "base")}

    def most_improved(self) -> list[Pair]:
        return sorted((pair for pair in self.pairs if pair.gain > (0, 0)), key=lambda pair: pair.gain, reverse=True)

    def most_worsened(self) -> list[Pair]:
        return sorted((pair for pair in self.pairs if pair.gain < (0, 0)), key=lambda pair: pair.gain)

    def summary(self) -> dict[str, Any]:
        """The metrics by model, for scripts."""
        summary: dict[str, Any] = {
            "base": {name: measurement.base for name, measurement in self.metrics.items()},
            "tuned": {name: measurement.tuned for name, measurement in self.metrics.items()},
            "difference": {
                name: {"value": measurement.difference, "interval": measurement.interval, "count": measurement.count}
                for name, measurement in self.metrics.items()
            },
            "models": {"base": self.base, "tuned": self.tuned},
            "data": self.data,
            "warnings": self.warnings,
            "one_answer": {side: self.only_answer(side) for side in SIDES},
        }
        if by_tool := self.by_tool():
            summary["by_tool"] = by_tool
        if self.labels:
            summary["labels"] = self.labels
            summary["confusion"] = {side: self.confusion(side).counts.tolist() for side in SIDES}
            summary["majority_baseline"] = self.confusion("tuned").majority_share
        if self.judge:
            summary["judge"] = {"model": self.judge, "model_judged": True, "votes": self.votes()}
        return summary

    def to_dict(self) -> dict[str, Any]:
        content = legacy.stored_keys(asdict(self))
        return content | {"pairs": [legacy.stored_keys(pair) for pair in content["pairs"]]}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        content = legacy.current_keys(content)
        metrics = {name: Measurement(**measurement) for name, measurement in content["metrics"].items()}
        described = {name: Metric(*metric) for name, metric in content.get("benchmark_metrics", {}).items()}
        pairs = list(map(_read_pair, content["pairs"]))
        return replace(cls(**content), metrics=metrics, pairs=pairs, benchmark_metrics=described)


def _read_pair(content: dict[str, Any]) -> Pair:
    judgement = Judgement(**content["judgement"]) if content.get("judgement") else None
    base, tuned = (Outcome(**content[side]) for side in SIDES)
    return replace(Pair(**content), base=base, tuned=tuned, judgement=judgement)
