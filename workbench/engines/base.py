"""All of an engine that needs no framework. A subclass loads the model and does the arithmetic."""

import functools
import logging
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

import numpy as np

from workbench import legacy
from workbench.config.engine import EngineConfig
from workbench.data.examples import Example, TokenSequence
from workbench.data.packing import Pack, make_pack
from workbench.data.pieces import Tree
from workbench.engines import check, depth_first
from workbench.engines.adapter import Adapter, write_adapter, write_settings
from workbench.engines.adapter_names import with_transformers_names
from workbench.engines.generation import Decoder, Generation, bytes_per_token
from workbench.engines.heap import keep_freed_memory
from workbench.engines.image_features import Features
from workbench.engines.memory import Plan
from workbench.engines.planning import choose_route, make_plan, plan_packs
from workbench.engines.prompt_cache import KeysAndValues, PromptCache
from workbench.engines.protocol import (
    Arrays,
    Chooser,
    Engine,
    OnPrefill,
    Prompt,
    Sampled,
    Sampling,
    Scores,
    Traversal,
    Weights,
)
from workbench.errors import InputError, OutOfMemory
from workbench.machine import process_peak_memory
from workbench.models.architecture import Architecture, Shapes
from workbench.models.rope import long_rope_threshold
from workbench.models.stored import is_language, layer_key, stored_tensors
from workbench.models.vision import VisionShape
from workbench.progress import OnProgress, ignore

log = logging.getLogger(__name__)

BETAS, EPSILON = (0.9, 0.999), 1e-8  # AdamW's
Slot = Literal["weights", "first_moment", "second_moment", "gradients"]
_SAVED: tuple[Slot, ...] = ("weights", "first_moment", "second_moment")
_LEAST_CACHE = 2**28  # bytes


@legacy.old_methods
class BaseEngine(ABC):
    device: str
    worker = 0
    workers = 1
    reserved = 0  # bytes of the memory limit that the plan leaves to another model
    plan: Plan

    def __init__(self, config: EngineConfig, folder: Path, model_config: dict[str, Any]) -> None:
        """A subclass goes on to load the frozen model from `folder` (or random weights, `from_scratch`), built as
        `model_config` says. That is the folder's config with the run's RoPE scaling."""
        self.config, self.folder, self.model_config = config, folder, model_config
        self.architecture = Architecture.from_config(model_config, stored_tensors(str(folder)))
        self.steps = 0  # updates so far, that which `_update` is making included
        self.start: Adapter | None = None  # the reference's adapter; None is the base model
        self.load_reference: Callable[[], Engine] | None = None  # where no adapter can be switched off instead
        self.prompt_cache = PromptCache(0, self._copy_tokens)
        self.check_fault: str | None = None  # the first that the check at load found
        self._checking = False  # a pass is part of that check, so it has no dropout
        self.on_progress: OnProgress = ignore  # hears of long waits while the engine loads
        self._passes = 0

    # What a subclass supplies. `fast` is False for one sequence through the library's own forward pass.

    @abstractmethod
    def linear_layers(self) -> Shapes:
        """Those in the language model's layers, the tower and the projector, under their names in transformers."""

    @abstractmethod
    def base_weights(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each quantized weight as training sees it, in float32, under its name in transformers."""

    @abstractmethod
    def attach(self, adapter: Adapter | None) -> None:
        """Make the adapter's weights the trained ones, or with None the whole model's. Missing DoRA magnitudes start as
        the base weights' row norms. Moments are allocated no sooner than needed: chat needs none."""

    @abstractmethod
    def _new_features(self, shape: VisionShape) -> Features: ...

    @abstractmethod
    def _score(self, pack: Pack, fast: bool, reference: bool) -> Scores: ...

    @abstractmethod
    def _backward(self, pack: Pack, fast: bool, weights: Weights, seed: int) -> Callable[[], np.ndarray]:
        """As `forward_backward`. Dropout draws from `seed`. Off the fast path, `weights` is always an array."""

    @abstractmethod
    def _traverse(self, plan: Plan, length: int, reference: bool) -> Traversal:
        """For one pack on the fast path, whose pieces have at most `length` ancestors."""

    @abstractmethod
    def _update(self, lr: float) -> float:
        """As `step`. Weight decay applies to every trained weight."""

    @abstractmethod
    def _new_decoder(self, reference: bool) -> Decoder: ...

    @staticmethod
    @abstractmethod
    def _copy_tokens(arrays: KeysAndValues, start: int, stop: int) -> KeysAndValues:
        """For the prompt cache."""

    @abstractmethod
    def _read(self, slot: Slot) -> Arrays:
        """Float32 copies, under the adapter's names, or in full fine-tuning under transformers'."""

    @abstractmethod
    def _take_gradient_sample(self) -> list[np.ndarray]:
        """Of each trained weight's gradient, the entries at `check.sample_stride`. Clears the gradients."""

    @abstractmethod
    def _write(self, slot: Slot, arrays: Arrays) -> None: ...

    @abstractmethod
    def _save_model(self, folder: Path) -> None:
        """The whole model with its config, as transformers saves it, in the base checkpoint's dtype."""

    @abstractmethod
    def _release(self) -> None:
        """Clear the gradients, and give back cached memory."""

    @abstractmethod
    def _guard(self) -> AbstractContextManager[None]:
        """Turn the framework's way of running out of memory into `OutOfMemory`."""

    @abstractmethod
    def sum_over_workers(self, values: np.ndarray) -> np.ndarray: ...

    def peak_memory(self) -> int:
        """A subclass answers for its GPU."""
        return process_peak_memory()

    def _use_portable_kernels(self) -> bool:
        """After a failed check: give up the kernels that only this device has. Returns whether there were any."""
        return False

    # The protocol.

    def prepare(self, longest: int, trains: bool = False) -> None:
        """Plan the memory, and fall back to the plain path unless the fast one proves right, backward too if the model
        `trains`."""
        sharing = self.ranks_on_device
        if self.config.packing == "tree" and longest > (long_rope_threshold(self.model_config) or longest):
            log.warning("Packing without sharing: this model turns a prefix differently in long and short sequences.")
            self.config = self.config.replace(packing="flat")
        self.plan = make_plan(self.config, self.architecture, longest, sharing, self.reserved)
        if self.config.packing != "off" and (reason := self._reason_against_fast_path(trains)):
            log.warning("Running one example at a time, which is slower but right: %s.", reason)
            self.config = self.config.replace(packing="off")
            self.plan = make_plan(self.config, self.architecture, longest, sharing, self.reserved)

    def run_for_check(self, pack: Pack, fast: bool, backward: bool) -> check.Result:
        """The pack on one path, without dropout. It leaves no gradient behind."""
        if not backward:
            return check.Result(self._score_subpacks(pack, fast, False).logprobs, [])
        self._checking = True
        try:
            logprobs = self._forward_backward(pack, pack.collect([1.0] * len(pack.sequences)), fast)()
        finally:
            self._checking, self._passes = False, 0
            gradients = self._take_gradient_sample()
        return check.Result(logprobs, gradients)

    @property
    def ranks_on_device(self) -> int:
        """How many processes share this one's memory."""
        return int(os.environ.get("LOCAL_WORLD_SIZE", self.workers)) if self.device != "cuda" else 1

    @property
    def pack_tokens(self) -> int:
        return self.plan.pack_tokens

    def make_packs(self, examples: Sequence[Example], whole: bool = True) -> list[Pack]:
        return plan_packs(self.plan, examples, whole)

    def planned_peak(self, pack: Pack) -> int:
        tree = Tree.of(pack)
        return self.plan.peak(tree.longest) if self.plan.plain else choose_route(self.plan, tree).peak

    def score(self, pack: Pack, reference: bool = False) -> Scores:
        if reference and self.load_reference:
            return self._reference_model.score(pack)
        return self._score_subpacks(pack, self.config.packing != "off", reference)

    def forward_backward(self, pack: Pack, weights: Weights) -> Callable[[], np.ndarray]:
        self.prompt_cache.clear()  # the backward pass was planned with its memory
        return self._forward_backward(pack, weights, self.config.packing != "off")

    def _forward_backward(self, pack: Pack, weights: Weights, fast: bool) -> Callable[[], np.ndarray]:
        if not len(pack.target_nodes):
            return lambda: np.zeros(0, np.float32)
        if self.device == "cpu":
            keep_freed_memory()
        subpacks = self._subpacks(pack, fast)
        with self._guard():
            if fast and len(subpacks) == 1:
                return self._train(pack, fast, weights)
            # A shared target's weight is the sum over its sequences, so only one subpack may carry it.
            left = np.array(weights(self.score(pack).logprobs) if callable(weights) else weights, np.float32)
            results = []
            for subpack, targets in subpacks:
                results.append((targets, self._train(subpack, fast, left[targets])))
                left[targets] = 0

        def logprobs() -> np.ndarray:
            joined = np.zeros(len(left), np.float32)
            for targets, fetch in results:
                joined[targets] = fetch()
            return joined

        return logprobs

    def step(self, lr: float) -> float:
        self.steps, self._passes = self.steps + 1, 0
        self._forget_computed()
        try:
            with self._guard():
                return self._update(lr)
        except OutOfMemory:
            self.steps -= 1
            raise

    def sample(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        reference: bool = False,
        choosers: Sequence[Chooser] | None = None,
        on_prefill: OnPrefill | None = None,
    ) -> Generator[Sampled, None, None]:
        if reference and self.load_reference:
            yield from self._reference_model.sample(prompts, sampling, False, choosers, on_prefill)
            return
        self.prompt_cache.budget = self._cache_budget
        new_decoder = functools.partial(self._new_decoder, reference)
        generation = Generation(new_decoder, self.prompt_cache, reference, long_rope_threshold(self.model_config))
        sequences = [given if isinstance(given, TokenSequence) else TokenSequence.prompt(given) for given in prompts]
        try:
            with self._guard():
                yield from generation.run(sequences, sampling, choosers, on_prefill)
        except OutOfMemory:
            self.prompt_cache.clear()  # so that the next try has its memory
            raise

    @functools.cached_property
    def context_capacity(self) -> int:
        with self._guard():
            return self._cache_budget // max(1, bytes_per_token(self._new_decoder(False)))

    @functools.cached_property
    def _cache_budget(self) -> int:
        """Half of the memory that the weights leave. The other half is for the rows that are being written."""
        return max(_LEAST_CACHE, int(self.plan.room - self.plan.peak(1)) // 2)

    def state(self) -> Arrays:
        arrays = {f"{slot}/{name}": array for slot in _SAVED for name, array in self._read(slot).items()}
        return arrays | {"steps": np.array([self.steps], np.int64)}

    def load_state(self, state: Arrays) -> None:
        slots = {
            slot: {name.removeprefix(f"{slot}/"): state[name] for name in state if name.startswith(f"{slot}/")}
            for slot in _SAVED
        }
        if self.config.method != "full":  # an earlier release's state may have other names, layers and rank
            adapter, attached = self.fitted(slots["weights"]), self._read("weights")
            slots = {slot: self.fitted(arrays).weights for slot, arrays in slots.items()}
            if adapter.rank != self.config.rank or adapter.weights.keys() != attached.keys():
                adapter.check_fits(self.linear_layers(), "the checkpoint")
                self.config = adapter.settings
                self.attach(adapter)
        for slot, arrays in slots.items():
            self._write(slot, arrays)
        self.steps, self._passes = int(state["steps"][0]), 0
        self._forget_computed()

    def fitted(self, weights: Arrays) -> Adapter:
        """An adapter for this model from weights under mlx-lm's names, or made on its language model alone."""
        first = next(name for name in self.linear_layers() if is_language(name) and layer_key(name))
        layers_name = re.split(r"\.\d+\.", first)[0]
        return with_transformers_names(Adapter(self.config, weights), self.architecture.family, layers_name)

    def gradients(self) -> Arrays:
        return self._read("gradients")

    def save(self, folder: Path) -> None:
        if self.config.method == "full":
            self._save_model(folder)
        else:
            write_adapter(Adapter(self.config, self._read("weights")), folder, self.linear_layers())
        write_settings(self.config, folder)

    def reduce_memory(self) -> str | None:
        self._passes = 0
        if self.architecture.vision:
            self._features.release()
        self.prompt_cache.clear()
        self._release()
        leaner = self.plan.leaner()
        if leaner is None:
            return None
        self.plan, change = leaner
        return change

    @functools.cached_property
    def _reference_model(self) -> Engine:
        assert self.load_reference
        return self.load_reference()

    @functools.cached_property
    def _features(self) -> Features:
        if self.architecture.vision is None:
            fix = "Choose SmolVLM, Qwen3-VL or Qwen3.5, or leave the images out."
            raise InputError(self.config.model, "takes no images", fix)
        return self._new_features(self.architecture.vision)

    def _forget_computed(self) -> None:
        self.prompt_cache.clear()
        if self.architecture.vision:
            self._features.weights_changed()

    def _reason_against_fast_path(self, backward: bool) -> str | None:
        if self.architecture.family.path == "plain":
            return f"models of the type {self.architecture.family.model_type!r} have layers that can't be packed here"
        pack = check.tiny_tree(self.architecture.vocabulary)
        try:
            plain = self.run_for_check(pack, False, backward)
        except Exception as error:  # then the plain path is nothing to fall back to
            if not backward:
                raise
            log.warning("Gradients can't be checked, since the library's own backward pass fails (%s).", error)
            plain = self.run_for_check(pack, False, False)

        def find_fault() -> str | None:
            try:
                fast = self.run_for_check(pack, True, backward)
            except Exception as error:  # an untested chip or library version may fail in any way
                return f"the fast path failed its check ({type(error).__name__}: {error})"
            return check.Differences.between(fast, plain).fault(self.config.dtype)

        self.check_fault = find_fault()
        if self.check_fault and self._use_portable_kernels():
            log.warning("Trying without this device's fused kernels, which is slower: %s.", self.check_fault)
            return find_fault()
        return self.check_fault

    def _score_subpacks(self, pack: Pack, fast: bool, reference: bool) -> Scores:
        count = len(pack.target_nodes)
        scores = Scores(np.zeros(count, np.float32), np.zeros(count, bool))
        with self._guard():
            for subpack, targets in self._subpacks(pack, fast):
                scores.logprobs[targets], scores.likeliest[targets] = self._score_tree(subpack, fast, reference)
        return scores

    def _score_tree(self, pack: Pack, fast: bool, reference: bool) -> Scores:
        route = choose_route(self.plan, Tree.of(pack)) if fast else None
        if route is None or len(route.outlines) == 1:
            return self._score(pack, fast, reference)
        return depth_first.score(self._traverse(route.plan, route.depth, reference), pack, route.outlines)

    def _train(self, pack: Pack, fast: bool, weights: Weights) -> Callable[[], np.ndarray]:
        route = choose_route(self.plan, Tree.of(pack), pack if callable(weights) else None) if fast else None
        if route is None or len(route.outlines) == 1:
            return self._backward(pack, fast, weights, self._next_seed())
        return depth_first.train(self._traverse(route.plan, route.depth, False), pack, route, weights, self._next_seed)

    def _subpacks(self, pack: Pack, fast: bool) -> list[tuple[Pack, np.ndarray]]:
        """The packs that really run, each with the places of its targets among the whole pack's. The plain path takes
        each sequence alone, and LongRoPE the short sequences apart from the long."""
        threshold = long_rope_threshold(self.model_config) or np.inf
        groups: dict[int, list[int]] = {}
        for index, targets in enumerate(pack.sequence_targets):
            if len(targets):
                is_long = pack.positions[pack.target_nodes[targets[-1]]] >= threshold
                groups.setdefault(int(is_long) if fast else index, []).append(index)
        if fast and len(groups) == 1:
            return [(pack, np.arange(len(pack.target_nodes)))]
        subpacks, sequences = [], pack.sequences
        for group in groups.values():
            subpack = make_pack([Example((sequences[index],)) for index in group], self.config.packing == "tree")
            places = np.zeros(len(subpack.target_nodes), np.int64)
            for index, targets in zip(group, subpack.sequence_targets, strict=True):
                places[targets] = pack.sequence_targets[index]
            subpacks.append((subpack, places))
        return subpacks

    def _next_seed(self) -> int:
        self._passes += 1
        entropy = [self.config.seed, self.steps, self.worker, self._passes]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0]) >> 1
