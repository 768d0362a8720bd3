"""Our engines as a model of lm-evaluation-harness. It cuts and tokenizes requests as the `hf` backend does."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from workbench.data.examples import Example, TokenSequence
from workbench.engines.protocol import Sampling
from workbench.errors import InputError
from workbench.evaluation.measure import Measurer
from workbench.inference.batches import batches
from workbench.progress import Progress
from workbench.replies.streaming import GrowingText


class HarnessModel(TemplateLM):
    def __init__(self, measurer: Measurer) -> None:
        super().__init__()
        self._measurer, self._renderer, self._context = measurer, measurer.model.renderer, measurer.model.context

    @property
    def eot_token_id(self) -> int:
        return int(self._renderer.document("")[-1])

    @property
    def prefix_token_id(self) -> int:
        """What stands before a text that has no context."""
        return int([*self._renderer.document_start, self.eot_token_id][0])

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokens = self._renderer.document(string)[:-1].tolist()
        return tokens[len(self._renderer.document_start) :] if add_special_tokens is False else tokens

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        """The choices of a question share its context, so the prefix tree computes that once."""
        examples = []
        for index, (_texts, context, continuation) in enumerate(requests):
            tokens = (context + continuation)[-self._context - 1 :]  # the last token is never an input
            trained = np.arange(len(tokens)) >= len(tokens) - len(continuation)
            examples.append(Example((TokenSequence(np.array(tokens), trained),), index))
        outcomes = self._measurer.score(examples, f"Benchmarking {self._measurer.name}")
        scores = [outcomes[index].scores for index in range(len(examples))]
        return [(-score["loss"][0], score["token_accuracy"][0] == score["token_accuracy"][1]) for score in scores]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [
            (index, make_disjoint_window(window))
            for index, request in enumerate(requests)
            for window in get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self._context, context_len=1
            )
        ]
        totals = [0.0] * len(requests)
        scored = self._loglikelihood_tokens([(None, *window) for _, window in windows])
        for (index, _), (logprob, _) in zip(windows, scored, strict=True):
            totals[index] += logprob
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        texts: dict[int, str] = {}
        for options in {repr(request.args[1]): request.args[1] for request in requests}.values():
            wanted = normalize_gen_kwargs(options)
            if (room := self._context - wanted["max_gen_toks"]) < 1:
                raise InputError("--benchmark", "its replies are longer than the model's context", "Choose another.")
            alike = [index for index, request in enumerate(requests) if request.args[1] == options]
            prompts = {index: self.tok_encode(requests[index].args[0])[-room:] for index in alike}
            for batch in batches(prompts, self._measurer.config.batch_size):
                self._measurer.on_progress(Progress(f"Benchmarking {self._measurer.name}", len(texts), len(requests)))
                texts |= zip(batch, self._continue([prompts[index] for index in batch], wanted, batch[0]), strict=True)
        return [texts[index] for index in range(len(requests))]

    def _continue(self, prompts: list[list[int]], wanted: Any, seed: int) -> list[str]:
        sampling = Sampling(
            max_tokens=wanted["max_gen_toks"],
            temperature=wanted.get("temperature", 0.0),
            top_p=wanted.get("top_p", 1.0),
            top_k=wanted.get("top_k", 0),
            stop_tokens=tuple(self._renderer.stop_tokens),
            seed=self._measurer.config.seed + seed,
        )
        texts = [GrowingText(self._decode, wanted["until"]) for _ in prompts]
        unfinished = set(range(len(prompts)))
        with closing(self._measurer.model.engine.sample(prompts, sampling, self._measurer.base)) as sampled:
            for row, token, finish in sampled:
                if row in unfinished and finish != "stop":
                    texts[row].add(token)
                if finish or texts[row].stop:
                    unfinished.discard(row)
                if not unfinished:
                    break
        return [text.whole() for text in texts]

    def _decode(self, tokens: Any) -> str:
        return self._renderer.tokenizer.decode(list(tokens), skip_special_tokens=True)
