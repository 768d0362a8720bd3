"""Generation, as far as it needs no framework: the prompt cache, the prefill in chunks, and rows that finish."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from workbench.data.examples import TokenSequence
from workbench.data.packing import PackedImages, common_prefix
from workbench.engines.prompt_cache import KeysAndValues, Prefix, PromptCache, Snapshot
from workbench.engines.protocol import Chooser, OnPrefill, Prefill, Sampled, Sampling

_SNAPSHOT_EVERY = 2048  # tokens of a prompt
# A template may write the last tokens of a prompt differently once the reply is history, as Qwen3.5 drops its <think>.
_HEADER_TOKENS = 16
_WORTH_SHARING = 64  # tokens; a shorter start that a batch has in common is computed in each row


class Span(NamedTuple):
    """Some tokens of a row's prompt."""

    row: int
    start: int
    stop: int


class Decoder(ABC):
    """An engine's part of generation, for one batch: `start`, `prefill` until each row holds all of its prompt but the
    last token, and then by turns `advance` and `sample` or `logits`."""

    chunk_tokens: int  # of a prompt, in one forward pass
    needs_snapshots = False  # whether some layer has a state that can't be cut back to an earlier token
    can_batch = True
    lengths: list[int]  # how many tokens each row holds

    @abstractmethod
    def start(self, prompts: Sequence[TokenSequence], prefixes: Sequence[Prefix], sampling: Sampling) -> None:
        """Begin a row for each prompt, which holds its cached prefix."""

    @abstractmethod
    def prefill(self, spans: Sequence[Span]) -> None:
        """Add the next chunk to each of these rows."""

    @abstractmethod
    def select(self, rows: list[int]) -> None:
        """Go on with these rows, which may repeat. It is called at least once before `advance`."""

    @abstractmethod
    def advance(self, tokens: list[int]) -> None:
        """Add a token to each row."""

    @abstractmethod
    def sample(self) -> list[int]:
        """Each row's next token, chosen on the device."""

    @abstractmethod
    def logits(self) -> np.ndarray:
        """(rows, vocabulary) in float32, for the next token."""

    @abstractmethod
    def export(self, row: int, start: int, stop: int) -> KeysAndValues:
        """A copy of these tokens' keys and values."""

    def snapshot(self, row: int) -> Snapshot | None:
        """A copy of the state of the layers that need one."""
        return None


@dataclasses.dataclass
class Generation:
    """Continues prompts under one set of weights."""

    new_decoder: Callable[[], Decoder]
    cache: PromptCache
    weights: Hashable  # tells the tuned model's cache from the reference's
    long_rope_from: int | None  # a longer sequence has other rotary angles from its first token on

    def run(
        self,
        prompts: Sequence[TokenSequence],
        sampling: Sampling,
        choosers: Sequence[Chooser] | None = None,
        on_prefill: OnPrefill | None = None,
    ) -> Generator[Sampled, None, None]:
        """As `Engine.sample`."""
        if not prompts:
            return
        decoder = self.new_decoder()
        if len(prompts) > 1 and (not decoder.can_batch or any(map(self._is_long, prompts))):
            for row, prompt in enumerate(prompts):
                reseeded = dataclasses.replace(sampling, seed=sampling.seed + row)
                for sampled in self.run([prompt], reseeded, choosers and [choosers[row]], on_prefill):
                    yield sampled._replace(row=row)
            return

        keys = [prompt.identities.tobytes() for prompt in prompts]
        distinct = dict(zip(keys, prompts, strict=True))
        keep = sampling.keep_cache or len(prompts) == 1
        self._share_common_start(list(distinct.values()), sampling)
        self._prefill(decoder, list(distinct.values()), sampling, keep, on_prefill)
        place_of = {key: place for place, key in enumerate(distinct)}
        decoder.select([place_of[key] for key in keys])
        yield from self._decode(decoder, prompts, sampling, choosers, keep)

    def _share_common_start(self, prompts: list[TokenSequence], sampling: Sampling) -> None:
        """Put what all prompts start with, such as a system prompt and tools, into the cache."""
        if len(prompts) == 1:
            return
        first, decoder = prompts[0], self.new_decoder()
        common = first.truncated(1 + min(common_prefix(first.identities, other.identities[:-1]) for other in prompts))
        cached = self.cache.find(self._variant(common), common.identities[:-1], decoder.needs_snapshots)
        if len(common) - cached.length > _WORTH_SHARING:
            self._prefill(decoder, [common], sampling, keep=False)
            self._remember(decoder, 0, common)

    def _prefill(
        self,
        decoder: Decoder,
        prompts: list[TokenSequence],
        sampling: Sampling,
        keep: bool,
        on_prefill: OnPrefill | None = None,
    ) -> None:
        prefixes = [
            self.cache.find(self._variant(prompt), prompt.identities[:-1], decoder.needs_snapshots)
            for prompt in prompts
        ]
        decoder.start(prompts, prefixes, sampling)
        snapshots = [
            _snapshot_places(prompt, prefix) if keep and decoder.needs_snapshots else set()
            for prompt, prefix in zip(prompts, prefixes, strict=True)
        ]
        cached, total = sum(decoder.lengths), sum(map(len, prompts))
        del prefixes  # the cache may evict these arrays
        while True:
            try:
                if on_prefill:
                    on_prefill(Prefill(cached, sum(decoder.lengths), total))
            except BaseException:  # the caller gives up; if it asks again, it goes on from here
                for row, prompt in enumerate(prompts):
                    self._remember(decoder, row, prompt)
                raise
            spans = [
                Span(row, held, self._chunk_end(prompt, held, decoder.chunk_tokens, snapshots[row]))
                for row, (prompt, held) in enumerate(zip(prompts, decoder.lengths, strict=True))
                if held < len(prompt) - 1
            ]
            if not spans:
                return
            decoder.prefill(spans)
            for row, _, stop in spans:
                if stop in snapshots[row]:
                    self._remember(decoder, row, prompts[row])

    def _chunk_end(self, prompt: TokenSequence, start: int, size: int, snapshots: set[int]) -> int:
        end = min(start + size, *(place for place in [*snapshots, len(prompt)] if place > start))
        if self.long_rope_from and self._is_long(prompt):
            end = max(end, self.long_rope_from + 1)  # transformers chooses the angles by a chunk's last position
        return min(end, len(prompt) - 1)

    def _decode(
        self,
        decoder: Decoder,
        prompts: Sequence[TokenSequence],
        sampling: Sampling,
        choosers: Sequence[Chooser] | None,
        keep: bool,
    ) -> Generator[Sampled, None, None]:
        rows = list(range(len(prompts)))  # the prompt of each place in the batch
        replies: list[list[int]] = [[] for _ in prompts]
        tokens = [int(prompt.tokens[-1]) for prompt in prompts]
        for count in range(1, sampling.max_tokens + 1):
            decoder.advance(tokens)
            if choosers:
                tokens = [choosers[row](logits) for row, logits in zip(rows, decoder.logits(), strict=True)]
            else:
                tokens = decoder.sample()
            for row, token in zip(rows, tokens, strict=True):
                replies[row].append(token)
            cut_off = "length" if count == sampling.max_tokens else None
            finishes = ["stop" if token in sampling.stop_tokens else cut_off for token in tokens]
            staying = [place for place, finish in enumerate(finishes) if not finish]
            try:
                for row, token, finish in zip(rows, tokens, finishes, strict=True):
                    yield Sampled(row, token, finish)
            except GeneratorExit:  # the caller has enough, as at a stop text
                staying = []
            if len(staying) == len(rows):
                continue
            for place in set(range(len(rows))).difference(staying) if keep else ():
                self._remember(decoder, place, prompts[rows[place]], replies[rows[place]])
            if not staying:
                return
            decoder.select(staying)
            rows, tokens = [rows[place] for place in staying], [tokens[place] for place in staying]

    def _remember(self, decoder: Decoder, row: int, prompt: TokenSequence, reply: Sequence[int] = ()) -> None:
        tokens = np.append(prompt.identities, np.array(reply, np.int64))[: decoder.lengths[row]]
        if self.long_rope_from and len(tokens) > self.long_rope_from and not self._is_long(prompt):
            return  # the angles changed in the middle of this reply
        snapshot = decoder.snapshot(row) if len(tokens) else None
        self.cache.add(self._variant(prompt), tokens, lambda start, stop: decoder.export(row, start, stop), snapshot)

    def _variant(self, prompt: TokenSequence) -> Hashable:
        return self.weights, self._is_long(prompt)

    def _is_long(self, prompt: TokenSequence) -> bool:
        return self.long_rope_from is not None and len(prompt) > self.long_rope_from


def bytes_per_token(decoder: Decoder) -> int:
    """In the keys and values that grow with a conversation. Measured, so that it holds for any family."""
    decoder.start([TokenSequence.prompt([0, 0, 0])], [Prefix(0, [], None, 0)], Sampling())
    decoder.prefill([Span(0, 0, 2)])
    return sum(array.nbytes for array in decoder.export(0, 0, 1))


def images_in_span(prompt: TokenSequence, start: int, stop: int) -> PackedImages | None:
    """The images among these tokens of a prompt, and their positions."""
    return PackedImages.of([prompt], [np.r_[np.full(start, -1), : stop - start]], stop - start)


def _snapshot_places(prompt: TokenSequence, prefix: Prefix) -> set[int]:
    """Where a later prompt is likely to branch off: where this one did, before the reply's header, and now and then."""
    return {prefix.matched, len(prompt) - _HEADER_TOKENS, *range(_SNAPSHOT_EVERY, len(prompt), _SNAPSHOT_EVERY)}
