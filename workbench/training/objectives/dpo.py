"""Direct preference optimization. A pair is one example, so the tree computes its prompt once."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from workbench.config.common import ReferenceConfig
from workbench.config.settings import setting
from workbench.data.examples import Example
from workbench.engines.protocol import Arrays
from workbench.errors import InputError
from workbench.training.batch import Batch
from workbench.training.objectives.base import Objective, Term, score_examples, sigmoid


@dataclass(frozen=True, kw_only=True)
class DpoConfig(ReferenceConfig):
    """The settings that DPO reads."""

    title = "DPO"

    label_smoothing: float = setting(0.0, "The share of pairs taken to be labelled wrongly.", least=0, most=0.49)
    sft_weight: float = setting(0.0, "The weight of an SFT loss on the better answers.", least=0)


class Dpo(Objective):
    """Raise the chosen answer's log-probability above the rejected one's, each measured from the reference's."""

    name, title, learns_from = "dpo", "DPO", "better and worse answers"
    settings = DpoConfig
    data_kind = "preference"
    adapter_lr, full_lr = 2e-5, 1e-6
    defaults = {"beta": 0.1}
    presets = {"Preferences: better and worse answers (DPO)": {}}
    loss_scaled_by = ("beta",)
    metric_names = ("accuracy", "margin", "chosen_reward", "rejected_reward")
    charts = {
        "Accuracy": {"training": "accuracy", "validation": "val_accuracy"},
        "Margin": {"chosen": "chosen_reward", "rejected": "rejected_reward", "margin": "margin"},
    }

    def __init__(self, config: DpoConfig, data: object = None) -> None:
        self.config, self.beta = config, config.beta or 0.0
        self._reference: dict[int, np.ndarray] = {}  # each pair's two log-probabilities, computed once for the run
        self._chosen_tokens = 0

    @classmethod
    def check_settings(cls, config: DpoConfig) -> None:
        if config.beta == 0:
            raise InputError("--beta", "DPO learns nothing at 0", "Give more than 0, such as 0.1.")

    def preview(self, batches: Iterable[Batch]) -> None:
        # Full fine-tuning has no adapter to switch off. Scoring now saves a second copy of the model.
        if self.config.method == "full":
            for batch in batches:
                self._score_new_pairs(batch, reference=False)

    def prepare(self, batch: Batch, step: int) -> Batch:
        self._score_new_pairs(batch, reference=True)
        self._chosen_tokens = sum(int(pair.sequences[0].trained.sum()) for pair in batch.examples)
        return batch

    def term(self, example: Example, logprobs: list[np.ndarray], batch: Batch) -> Term:
        # An answer's reward is β · (Σ log p - Σ log p_reference), and the margin m is the difference of the two.
        chosen, rejected = self.beta * (_sums(logprobs) - self._reference[_key(example)])
        margin, share = chosen - rejected, 1 / len(batch.examples)

        # The robust loss (Chowdhury et al. 2024), with a share ε of wrong labels. At ε = 0 it is -log sigmoid(m).
        #   loss      = ((1 - ε) · softplus(-m) - ε · softplus(m)) / (1 - 2ε)
        #   -∂loss/∂m = ((1 - ε) · sigmoid(-m) + ε · sigmoid(m)) / (1 - 2ε)
        #   ∂m/∂log p = β for a chosen token, and -β for a rejected one
        epsilon = self.config.label_smoothing
        loss = ((1 - epsilon) * np.logaddexp(0, -margin) - epsilon * np.logaddexp(0, margin)) / (1 - 2 * epsilon)
        weight = self.beta * ((1 - epsilon) * sigmoid(-margin) + epsilon * sigmoid(margin)) / (1 - 2 * epsilon)

        # The optional SFT loss is a mean over the step's chosen tokens.
        sft = self.config.sft_weight / self._chosen_tokens
        metrics = dict(zip(self.metric_names, share * np.array([margin > 0, margin, chosen, rejected]), strict=True))
        return Term(share * loss - sft * logprobs[0].sum(), [share * weight + sft, -share * weight], metrics)

    def state(self) -> Arrays:
        logprobs = np.array(list(self._reference.values()), np.float32)
        return {"pairs": np.array(list(self._reference), np.int64), "logprobs": logprobs}

    def load_state(self, state: Arrays) -> None:
        self._reference = dict(zip(state["pairs"].tolist(), state["logprobs"], strict=True))

    def _score_new_pairs(self, batch: Batch, reference: bool) -> None:
        new = [pair for pair in batch.examples if _key(pair) not in self._reference]
        if not new:
            return
        scores = score_examples(batch if len(new) == len(batch.examples) else Batch(batch.engine, new), reference)
        sums = np.array([_sums(scores[pair]) if pair in scores else (0, 0) for pair in new], np.float32)  # (pairs, 2)
        self._reference.update(zip(map(_key, new), batch.engine.sum_over_workers(sums), strict=True))


def _sums(logprobs: list[np.ndarray]) -> np.ndarray:
    # Rounded as the stored reference is, so that a pair ties with it exactly before the first update.
    return np.array([values.sum() for values in logprobs], np.float32).astype(float)


def _key(pair: Example) -> int:
    content = b"|".join(sequence.identities.tobytes() + sequence.trained.tobytes() for sequence in pair.sequences)
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)
