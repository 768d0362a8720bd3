"""One model on the cases: how likely it finds the right replies, and whether its own are right."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from workbench.config.data import DataConfig
from workbench.config.evaluation import EvalConfig
from workbench.data.examples import Example, TokenSequence
from workbench.data.packing import make_packs
from workbench.data.quality.labels import plain_label
from workbench.data.rows import Row
from workbench.data.tokenization.row_tokenizer import RowTokenizer, kind_of
from workbench.engines.protocol import Sampling
from workbench.errors import Failure, OutOfMemory
from workbench.evaluation.cases import Case
from workbench.evaluation.result import Outcome
from workbench.evaluation.tool_calls import call_checks, right_arguments
from workbench.inference.batches import batches
from workbench.inference.model import Model
from workbench.paths import ASSETS
from workbench.progress import OnProgress, Progress
from workbench.replies import answers
from workbench.training.generation import generate

_SHORT_ANSWER = 60  # characters
_TEXT_TOKENS = 48  # enough to complete the ending of a text


@dataclass(frozen=True)
class Measurer:
    model: Model
    base: bool
    config: EvalConfig
    data: DataConfig
    on_progress: OnProgress

    @property
    def name(self) -> str:
        return str(self.model.base_name) if self.base else self.model.name

    def measure(self, cases: Sequence[Case]) -> dict[int, Outcome]:
        """By the case's index. A case that this model can't take has no outcome."""
        examples = [
            Example(sequences, index) for index, case in enumerate(cases) if (sequences := self._sequences(case))
        ]
        outcomes = self.score(examples, f"Scoring {self.name}")
        if self.config.generate:
            prompts = {example.row: self._prompt(cases[example.row], example.sequences[0]) for example in examples}
            for index, reply, cut_off in self._generate({i: prompt for i, prompt in prompts.items() if prompt}, cases):
                outcome = outcomes[index]
                outcome.reply, outcome.cut_off = reply, cut_off and cases[index].text is None
                outcome.scores |= {name: (float(passed), 1) for name, passed in check(cases[index], reply).items()}
                outcome.arguments = right_arguments(cases[index], reply)
        return outcomes

    def general_text(self) -> list[Outcome]:
        """On prose that has nothing to do with any task. A rise of this loss is forgetting."""
        paragraphs = (ASSETS / "general_text.txt").read_text(encoding="utf-8").strip().split("\n\n")
        examples = [Example(self._document(text, end=False), index) for index, text in enumerate(paragraphs)]
        outcomes = self.score(examples, f"Checking {self.name} on general text")
        return [Outcome({"general_loss": outcomes[index].scores["loss"]}) for index in range(len(examples))]

    @property
    def length_limit(self) -> int:
        return min(self.data.max_length or self.model.context, self.model.context)

    def _sequences(self, case: Case) -> tuple[TokenSequence, ...]:
        if case.text is not None:
            return self._document(case.text, end=case.row.content["text"].endswith(case.text))
        content = case.content
        row_tokenizer = RowTokenizer(self.model.renderer, self.data, kind_of(content), self.length_limit)
        examples = row_tokenizer.tokenize([Row(content, case.row.where)])[0].examples
        return tuple(examples[-1]) if examples else ()

    def _document(self, text: str, end: bool) -> tuple[TokenSequence, ...]:
        tokens = self.model.renderer.document(text)[: None if end else -1][: self.length_limit]
        return (TokenSequence(tokens, np.ones(len(tokens), bool)),) if len(tokens) > 1 else ()

    def _prompt(self, case: Case, sequence: TokenSequence) -> TokenSequence:
        """Empty where there is nothing to ask."""
        if case.text is None:
            return sequence.truncated(int(sequence.trained.argmax()))
        start, ending = case.halves()
        return TokenSequence.prompt(self.model.renderer.document(start)[:-1][1 - self.length_limit :] if ending else [])

    def score(self, examples: list[Example], task: str) -> dict[int, Outcome]:
        """The loss and the token accuracy of each example, by its `row`."""
        engine = self.model.engine
        outcomes: dict[int, Outcome] = {}
        for pack in make_packs(examples, engine.pack_tokens):
            self.on_progress(Progress(task, len(outcomes), len(examples)))
            scores = engine.score(pack, reference=self.base)
            if not np.isfinite(scores.logprobs).all():
                raise Failure(f"{self.name} gives probabilities that are not finite. Try --dtype float32.")
            spread = iter(zip(pack.spread(scores.logprobs), pack.spread(scores.likeliest), strict=True))
            for example in pack.examples:
                (logprobs, likeliest), *rejected = [next(spread) for _ in example.sequences]
                outcome = outcomes[example.row] = Outcome({"loss": (-float(logprobs.sum(dtype=float)), len(logprobs))})
                outcome.scores["token_accuracy"] = (float(likeliest.sum()), len(logprobs))
                if rejected:
                    outcome.scores["preferred"] = (float(logprobs.mean() > rejected[0][0].mean()), 1)
        return outcomes

    def _generate(self, prompts: dict[int, TokenSequence], cases: Sequence[Case]) -> Iterator[tuple[int, str, bool]]:
        """Each case's index, its greedy reply, and whether that was cut off."""
        renderer, done = self.model.renderer, 0
        for batch in batches(prompts, self.config.batch_size):
            self.on_progress(Progress(f"Generating with {self.name}", done, len(prompts)))
            wanted = _TEXT_TOKENS if all(cases[index].text is not None for index in batch) else self.config.max_tokens
            room = self.model.context - len(prompts[batch[0]])
            sampling = Sampling(max_tokens=min(wanted, room), stop_tokens=tuple(renderer.stop_tokens))
            try:
                replies = generate(self.model.engine, [prompts[index] for index in batch], sampling, self.base)
            except OutOfMemory:
                raise OutOfMemory("Out of memory with a single reply. Lower --max-length or --max-tokens.") from None
            for index, tokens in zip(batch, replies, strict=True):
                yield index, renderer.decode_reply(prompts[index], tokens), tokens[-1] not in sampling.stop_tokens
            done += len(batch)


def check(case: Case, reply: str) -> dict[str, bool]:
    """The checks that make sense for this case's reference."""
    if case.text is not None:
        return {"exact_match": reply.strip().startswith(case.halves()[1].strip())}
    reference, tools = answers.as_message(case.reference, case.tools), case.tools
    checks = {"exact_match": answers.exact_match(reply, reference, tools)} | call_checks(case, reply)
    if reference.get("tool_calls"):
        checks["tool_name"] = answers.same_tool_names(reply, reference, tools)
        checks["tool_arguments"] = answers.same_tool_calls(reply, reference, tools)
        return checks
    if tools:
        checks["no_needless_call"] = answers.same_tool_names(reply, reference, tools)
    if answers.valid_json(reference):
        checks["valid_json"] = answers.valid_json(reply)
    elif answers.ends_in_number(reference):
        checks["final_number"] = answers.same_final_number(reply, reference)
    if "valid_json" not in checks and 0 < len(reference["content"]) <= _SHORT_ANSWER:
        checks["contains_answer"] = _contains(answers.as_message(reply, tools)["content"], plain_label(reference))
    return checks


def _contains(reply: str, answer: str) -> bool:
    """As whole words, so that "14" is found neither in "140" nor in "3.14"."""
    words = r"\s+".join(map(re.escape, answer.split()))
    return bool(re.search(rf"(?<![a-z\d])(?<!\d[.,]){words}(?![a-z\d]|[.,]\d)", reply.casefold()))
