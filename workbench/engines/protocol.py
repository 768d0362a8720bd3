"""What an engine does. It knows nothing of objectives, data files or schedules."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from workbench.config.engine import EngineConfig
from workbench.data.examples import Example, TokenSequence
from workbench.data.packing import Pack
from workbench.data.pieces import Piece

# One weight for each of a pack's targets, or a function from the targets' log-probabilities to them. The function is
# called for each piece of a large pack, with NaN for the targets not yet scored. Weights are read only of targets whose
# examples are scored in full.
Weights = np.ndarray | Callable[[np.ndarray], np.ndarray]
# Arrays under names that are the same on both engines.
Arrays = dict[str, np.ndarray]
# Token ids alone, or a sequence with its images.
Prompt = Sequence[int] | TokenSequence


class Scores(NamedTuple):
    """For each of a pack's targets."""

    logprobs: np.ndarray
    likeliest: np.ndarray  # whether no other token was more likely


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 512
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    stop_tokens: tuple[int, ...] = ()
    seed: int = 0
    keep_cache: bool = False  # for a batch that a later call continues; a lone prompt is always kept


class Sampled(NamedTuple):
    row: int  # which prompt
    token: int
    finish: str | None  # on a row's last token: "stop" if that is a stop token, else "length"


class Prefill(NamedTuple):
    """How far the prompts have been read, in tokens."""

    cached: int  # came from the prompt cache
    done: int  # with those
    total: int


# Called before each chunk of the prompts and after the last. It may raise to give up.
OnPrefill = Callable[[Prefill], None]
# Chooses a row's next token from its logits, in place of `Sampling`: for grammars, penalties and log-probabilities.
Chooser = Callable[[np.ndarray], int]


class Traversal(Protocol):
    """One pack's pieces, depth first. It holds each layer's keys and values, or states, along the current path."""

    def forward(self, piece: Piece, seed: int | None) -> Callable[[], Scores]:
        """Keep what later pieces need of the spine, and nothing else. Without a seed there is no dropout."""

    def backward(self, piece: Piece, weights: Weights, seed: int) -> Callable[[], np.ndarray]:
        """As `Engine.forward_backward`. It takes up the gradients that later pieces have left for its spine, and adds
        to those of its ancestors."""


class Engine(Protocol):
    """A model on a device. Any method may raise `OutOfMemory`."""

    config: EngineConfig  # as resolved: engine, dtype, alpha, length limit, and packing after the check at load
    device: str  # "cpu", "cuda", "mps" or "metal"
    worker: int  # this process's place among the `workers` that torchrun or mlx.launch started
    workers: int

    @property
    def pack_tokens(self) -> int:
        """The most tokens in one pass. A larger pack is taken piece by piece."""

    def make_packs(self, examples: Sequence[Example], whole: bool = True) -> list[Pack]:
        """As few packs as will fit, usually one. Unless `whole`, an example's sequences may go to different ones."""

    def planned_peak(self, pack: Pack) -> int:
        """The bytes that training on it is expected to take."""

    def score(self, pack: Pack, reference: bool = False) -> Scores:
        """The reference is the model as it was at the start: the base model, or with the `start_from` adapter."""

    def forward_backward(self, pack: Pack, weights: Weights) -> Callable[[], np.ndarray]:
        """Add the gradient of -Σ weight · logprob. The result fetches the log-probabilities: call it after `step`,
        so that the device is waited for once."""

    def step(self, lr: float) -> float:
        """Sum the gradients over the workers, clip, update and clear them. Returns their norm before clipping."""

    def sample(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        reference: bool = False,
        choosers: Sequence[Chooser] | None = None,
        on_prefill: OnPrefill | None = None,
    ) -> Generator[Sampled, None, None]:
        """Continue the prompts in one batch. What they share with each other, or with earlier prompts and replies
        under the same weights, is computed once."""

    @property
    def context_capacity(self) -> int:
        """The tokens of the longest conversation that fits in memory together with its copy in the prompt cache."""

    def state(self) -> Arrays:
        """Trained weights, optimizer moments and the count of steps, from which dropout draws too."""

    def load_state(self, state: Arrays) -> None: ...

    def gradients(self) -> Arrays:
        """The gradients gathered since the last step, named as the weights are."""

    def save(self, folder: Path) -> None:
        """Write the result into an existing folder: a PEFT adapter, or the whole model after full fine-tuning."""

    def reduce_memory(self) -> str | None:
        """After `OutOfMemory`: drop the gathered gradients and take the next leaner setting, which changes no result.
        Returns what changed, or None if nothing is left to try."""

    def sum_over_workers(self, values: np.ndarray) -> np.ndarray: ...

    def peak_memory(self) -> int:
        """Bytes: the device's peak, or on a CPU the process's."""
