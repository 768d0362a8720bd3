"""A step's examples, shared out among the ranks and cut into packs."""

import bisect
import logging
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from workbench import legacy
from workbench.data.examples import Example
from workbench.data.packing import Pack, make_pack, make_packs
from workbench.engines.protocol import Engine
from workbench.errors import OutOfMemory

log = logging.getLogger(__name__)
Result = TypeVar("Result")


@legacy.old_attribute("metrics", "figures")
class Batch:
    """`examples` are those of the whole step, on every rank; this rank takes those in `computed`, as `packs`.

    Examples in `idle` count in the step's size but add nothing to its loss, so they are not computed. Unless they
    are `shared_out`, the examples are this rank's alone.
    """

    def __init__(
        self,
        engine: Engine,
        examples: Sequence[Example],
        whole: bool = True,
        idle: Collection[Example] = (),
        shared_out: bool = True,
    ) -> None:
        self.engine, self.examples, self._whole = engine, examples, whole
        self.trained_tokens = sum(example.trained_tokens for example in examples)
        self.metrics: dict[str, float] = {}  # what the objective found while preparing the batch
        self._share = engine.config.packing == "tree"
        needed = [example for example in examples if example.trained_tokens and example not in idle]
        self.computed = self._part_of_rank(needed) if shared_out else needed
        self._cut()

    def over_packs(self, work: Callable[[list[Pack]], Result]) -> Result:
        """Do the work, and do it again in less memory for as long as it runs out."""
        while True:
            if self._budget != self.engine.pack_tokens:
                self._cut()
            try:
                return work(self.packs)
            except OutOfMemory as error:
                reason = str(error)
            # Outside the handler, whose traceback would keep the failed attempt's arrays alive.
            change = self.engine.reduce_memory()
            if change is None:
                raise OutOfMemory(
                    f"Out of memory even at the leanest setting ({reason.rstrip('.')}). "
                    "Lower --max-length, add --bits 4, or choose a smaller model."
                )
            log.warning("Out of memory; trying again with %s. The result stays the same.", change)

    def _cut(self) -> None:
        self._budget = self.engine.pack_tokens
        packs = self.engine.make_packs(self.computed, self._whole)
        self.packs = [pack for pack in packs if len(pack.target_nodes)]

    def _part_of_rank(self, examples: list[Example]) -> Sequence[Example]:
        """Cut the tree into one part for each rank, so that the largest part computes the fewest tokens."""
        if self.engine.workers == 1 or not examples:
            return examples

        def parts(budget: int) -> list[Pack]:
            return make_packs(examples, budget, self._share)

        total = len(make_pack(examples, self._share).tokens)
        budgets = range(
            total // self.engine.workers, sum(example.tokens for example in examples) + total + 1, 1 + total // 64
        )
        best = parts(budgets[bisect.bisect_left(budgets, True, key=lambda n: len(parts(n)) <= self.engine.workers)])
        return best[self.engine.worker].examples if self.engine.worker < len(best) else ()
