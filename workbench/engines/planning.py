"""Choosing how a run's work is cut: a plan for the run, and by that plan a route through each pack's tree."""

import bisect
import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from workbench.config.engine import EngineConfig
from workbench.data.examples import Example
from workbench.data.packing import Pack, make_pack, make_packs
from workbench.data.pieces import Outline, Tree, Visit, parts_an_example, visits
from workbench.engines.memory import LEAST_CHUNK, Plan, memory_limit
from workbench.machine import choose_dtype, this_machine
from workbench.models.architecture import Architecture
from workbench.models.support import engine_for

# Two sizes of piece for each doubling.
_PIECE_SIZES = [base << shift for shift in range(12) for base in (LEAST_CHUNK, 3 * LEAST_CHUNK // 2)]
_TRAINING_COST = 2.3  # of a forward and a backward pass, in forward passes
_RECOMPUTING_COST = {"none": 0, "attention": 0.5, "mlp": 0.5, "all": 1, "offload": 1}  # likewise
_WORTH_MORE_MEMORY = 1.1  # how much faster a piece must be that is larger than `enough_tokens`


@dataclass(frozen=True)
class Route:
    """One way through a pack's tree."""

    plan: Plan  # with the ancestors' memory set aside
    outlines: Sequence[Outline]
    visits: Sequence[Visit]

    @property
    def largest(self) -> int:
        """Tokens in one pass."""
        return max(visit.outline.size for visit in self.visits)

    @property
    def depth(self) -> int:
        """The most ancestors that a piece has."""
        return max(outline.end for outline in self.outlines)

    @property
    def peak(self) -> int:
        return self.plan.peak(self.largest)

    @property
    def fits(self) -> bool:
        return self.plan.least_peak(self.largest) <= self.plan.room


def choose_route(plan: Plan, tree: Tree, weighed: Pack | None = None) -> Route:
    """The cheapest route that fits, or else the leanest. Large pieces may need their layers recomputed, and small ones
    make more of the tree a trunk, which goes forward twice.

    `weighed` is the pack, if its weights depend on its log-probabilities: parting an example then costs one more pass.
    """
    if plan.plain:
        return _route(plan, tree, tree.size)
    most, enough = min(plan.pack_tokens, tree.size), plan.enough_tokens
    routes, costs = [], {}
    for size in sorted({size for size in (most, enough, tree.longest, *_PIECE_SIZES) if size <= most}, reverse=True):
        routes.append(route := _route(plan, tree, size))
        if not route.fits:
            continue
        modes = route.plan.recomputed(route.largest)
        recomputed = sum(_RECOMPUTING_COST[mode] for mode in modes) / len(modes)
        cost = sum(
            max(outline.size, plan.least_efficient) * (_TRAINING_COST + recomputed if backward else 1)
            for outline, backward in route.visits
        )
        if weighed and len(route.outlines) > 1 and parts_an_example(weighed, route.outlines):
            cost += tree.size
        costs[len(routes) - 1] = cost * _WORTH_MORE_MEMORY if route.largest > enough else cost
        if route.largest <= enough and (not recomputed or plan.recompute != "auto"):
            break  # smaller pieces would save nothing
    if costs:
        return routes[min(costs, key=costs.__getitem__)]
    return min(routes, key=lambda route: route.plan.least_peak(route.largest))


def _route(plan: Plan, tree: Tree, size: int) -> Route:
    outlines = tree.cut(size)
    order = visits(outlines, joined_size=0 if plan.config.dropout else size)
    waiting = most_waiting = 0
    for outline, backward in order:
        if outline.spine:
            waiting += -1 if backward else 1
            most_waiting = max(most_waiting, waiting)
    return Route(plan.with_ancestors(max(outline.end for outline in outlines), most_waiting), outlines, order)


def plan_packs(plan: Plan, examples: Sequence[Example], whole: bool) -> list[Pack]:
    """One pack for all the examples, so that each distinct token is computed once.

    Where every head has keys of its own, a prefix's keys, values and gradients outweigh its layers' inputs. If only
    the inputs fit, the examples go into several packs, and each computes the prefix again.
    """
    share = plan.config.packing == "tree"
    if plan.plain:
        return make_packs(examples, plan.pack_tokens, share, whole)
    if not examples:
        return []
    pack = make_pack(examples, share)
    tree = Tree.of(pack)
    if not tree.size or choose_route(plan, tree).fits or plan.least_peak(tree.longest) > plan.room:
        return [pack]
    return make_packs(examples, _most_tokens(plan, tree.longest, plan.pack_tokens), share, whole)


def make_plan(
    config: EngineConfig, architecture: Architecture, longest: int, sharing: int = 1, reserved: int = 0
) -> Plan:
    """The fastest plan that fits, or else the leanest. `config` names its engine and dtype, `sharing` processes have
    the device between them, and each leaves `reserved` bytes to something else."""
    limit = memory_limit(config) // sharing - reserved
    chunk = 2048 if this_machine().on_cpu(config.engine) else 16384  # past this, nothing gets faster
    while True:
        loss_chunk = config.loss_chunk or min(chunk // 4, 1024)
        sizes = config.block_size or min(chunk, 1024), config.chunk_size or chunk, loss_chunk
        plan = Plan(config, architecture, longest, limit, config.recompute, config.pack_tokens or longest, *sizes)
        if chunk == LEAST_CHUNK or _has_room_for_chunks(plan, chunk):
            break
        chunk //= 2
    return dataclasses.replace(plan, pack_tokens=config.pack_tokens or max(plan.enough_tokens, 2 * longest))


def _has_room_for_chunks(plan: Plan, chunk: int) -> bool:
    """Beside the longest sequence as a whole or, once the chunks are of a moderate size, in pieces of at least one."""
    if plan.least_peak(max(plan.longest, chunk)) <= plan.room:
        return True
    if plan.plain or chunk > 2048:
        return False
    route = choose_route(plan, _forest([plan.longest]))
    return route.fits and route.largest >= chunk


def _most_tokens(plan: Plan, least: int, wanted: int) -> int:
    lengths = range(least, max(wanted, least) + 1)
    fitting = bisect.bisect_right(lengths, plan.room, key=plan.least_peak)
    return lengths[max(fitting - 1, 0)]


def _forest(lengths: Sequence[int]) -> Tree:
    """Sequences that share nothing."""
    return Tree([0, *itertools.accumulate(lengths)], [-1] * len(lengths))


@dataclass(frozen=True)
class Estimate:
    bytes: int
    limit: int
    trainable_parameters: int
    plan: Plan


def estimate(config: EngineConfig, longest: int, step_tokens: int | None = None, reserved: int = 0) -> Estimate:
    """The peak memory of training on sequences up to `longest`, in steps that compute up to `step_tokens`."""
    architecture = Architecture.of(config.model)
    engine = engine_for(config.model, architecture.family, config.engine)
    config = config.replace(engine=engine, dtype=choose_dtype(config.dtype, engine))
    if architecture.family.path == "plain":
        config = config.replace(packing="off")
    plan = make_plan(config, architecture, longest, reserved=reserved)
    if plan.plain:
        peak = plan.peak(longest)
    else:
        count, rest = divmod(max(longest, min(plan.pack_tokens, step_tokens or plan.pack_tokens)), longest)
        peak = choose_route(plan, _forest([longest] * count + ([rest] if rest else []))).peak
    return Estimate(peak, plan.limit, plan.trainable_parameters, plan)


def frozen_bytes(config: EngineConfig, longest: int) -> int:
    """What a model that only scores adds to a process. It needs a little less than if its last layer were trained."""
    barely_trained = estimate(config.replace(rank=1, layers=1, recompute="all", offload=False), longest)
    return barely_trained.bytes - barely_trained.plan.library_bytes
