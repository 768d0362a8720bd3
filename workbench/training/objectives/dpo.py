"""Direct preference optimization. A pair is one example, so the tree computes its prompt once."""

import hashlib
from collections.abc import Iterable

import numpy as np

from workbench.config.train import TrainConfig
from workbench.data.examples import Example
from workbench.engines.protocol import Arrays
from workbench.training.batch import Batch
from workbench.training.objectives.base import Objective, Term, score_examples


class Dpo(Objective):
    figures = ("accuracy", "margin", "chosen_reward", "rejected_reward")

    def __init__(self, config: TrainConfig) -> None:
        self.config, self.beta = config, config.beta or 0.0
        self._reference: dict[int, np.ndarray] = {}  # each pair's two log-probabilities, computed once for the run
        self._chosen_tokens = 0

    def preview(self, batches: Iterable[Batch]) -> None:
        # Full fine-tuning has no adapter to switch off. Asking now saves a second copy of the model.
        if self.config.method == "full":
            for batch in batches:
                self._remember(batch, reference=False)

    def prepare(self, batch: Batch, step: int) -> Batch:
        self._remember(batch, reference=True)
        self._chosen_tokens = sum(int(pair.sequences[0].trained.sum()) for pair in batch.examples)
        return batch

    def term(self, example: Example, logprobs: list[np.ndarray], batch: Batch) -> Term:
        chosen, rejected = self.beta * (_sums(logprobs) - self._reference[_key(example)]).astype(float)
        margin, flipped, share = chosen - rejected, self.config.label_smoothing, 1 / len(batch.examples)
        # The robust loss (Chowdhury et al. 2024), as in TRL. Without smoothing it is -log sigmoid(margin).
        right, wrong = (1 - flipped) / (1 - 2 * flipped), flipped / (1 - 2 * flipped)
        if_right, if_wrong = np.logaddexp(0, -margin), np.logaddexp(0, margin)
        pull = share * self.beta * (right * np.exp(-if_wrong) + wrong * np.exp(-if_right))
        sft = self.config.sft_weight / self._chosen_tokens
        loss = share * (right * if_right - wrong * if_wrong) - sft * logprobs[0].sum()
        figures = share * np.array([margin > 0, margin, chosen, rejected])
        return Term(loss, [pull + sft, -pull], dict(zip(self.figures, figures, strict=True)))

    def state(self) -> Arrays:
        logprobs = np.array(list(self._reference.values()), np.float32)
        return {"pairs": np.array(list(self._reference), np.int64), "logprobs": logprobs}

    def load_state(self, state: Arrays) -> None:
        self._reference = dict(zip(state["pairs"].tolist(), state["logprobs"], strict=True))

    def _remember(self, batch: Batch, reference: bool) -> None:
        if new := [pair for pair in batch.examples if _key(pair) not in self._reference]:
            scores = score_examples(batch if len(new) == len(batch.examples) else Batch(batch.engine, new), reference)
            own = np.array([_sums(scores[pair]) if pair in scores else (0, 0) for pair in new], np.float32)
            self._reference.update(zip(map(_key, new), batch.engine.sum_over_workers(own), strict=True))


def _sums(logprobs: list[np.ndarray]) -> np.ndarray:
    return np.array([values.sum() for values in logprobs], np.float32)


def _key(pair: Example) -> int:
    content = b"|".join(sequence.identities.tobytes() + sequence.trained.tobytes() for sequence in pair.sequences)
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)
