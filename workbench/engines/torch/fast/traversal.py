"""How a pack's tokens see each other, and how a piece's tokens see their ancestors in the pieces before it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from workbench.data.packing import Pack
from workbench.engines.torch.fast.attention import KeyValueStack, Link, Tiling, attend
from workbench.engines.torch.fast.layers import Layer, State


@dataclass
class Ancestors:
    """What each layer has left of the path that a depth-first traversal has gone down. Gradients gather here too."""

    length: int  # of the longest such path
    stacks: dict[Layer, KeyValueStack] = field(default_factory=dict)
    states: dict[Layer, dict[int, State]] = field(default_factory=dict)  # by the depth at which each holds


@dataclass(frozen=True)
class Place:
    """Where a piece lies in a traversal."""

    ancestors: Ancestors
    spine: Tensor
    tip: int | None
    descending: bool  # it leaves its spine to later pieces; else it takes up their gradients


@dataclass(frozen=True)
class TreeContext:
    """The layers' `Context` in training and scoring."""

    pack: Pack
    inputs: Callable[[Layer], Any]
    tiling: Callable[[Layer], Tiling]
    block_size: int  # tokens that a recurrent layer takes at once
    place: Place | None

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        link = None
        if place := self.place:
            stacks = place.ancestors.stacks
            if layer not in stacks:
                stacks[layer] = KeyValueStack(place.ancestors.length, keys, values)
            link = Link(stacks[layer], self.pack.depth, place.spine)
            if place.descending:
                link.push(keys, values)
        return attend(queries, keys, values, self.tiling(layer), layer.scale, link, layer.sinks)

    def recur(self, layer: Layer, x: Tensor) -> Tensor:
        """Each segment goes on from its parent's state."""
        # A recurrence keeps many intermediates: for more than a block, they are made again instead.
        again = torch.is_grad_enabled() and len(x) > self.block_size
        advance = functools.partial(checkpoint, layer.advance, use_reentrant=False) if again else layer.advance
        stored = self.place.ancestors.states.setdefault(layer, {}) if self.place else {}
        parents, tip = self.pack.parents.tolist(), self.place.tip if self.place else None
        needed, states, outs = {*parents, tip}, {-1: stored.get(self.pack.depth)}, []
        for segment, rows in enumerate(x.split(np.diff(self.pack.bounds).tolist())):
            state = states[parents[segment]]
            for block in rows.split(self.block_size):
                out, state = advance(block, state)
                outs.append(out)
            if segment in needed:
                states[segment] = state
        out = torch.cat(outs) if len(outs) > 1 else outs[0]
        return out if tip is None else self._hand_over(out, states[tip], stored)

    def _hand_over(self, out: Tensor, state: Any, stored: dict[int, State]) -> Tensor:
        """The state at the spine's tip is left as a leaf of autograd, in whose `grad` later pieces add up theirs."""
        assert self.place
        end = self.pack.depth + len(self.place.spine)
        if not self.place.descending:
            return _TakeUpGradients.apply(out, functools.partial(stored.pop, end), *state)
        for depth in [depth for depth in stored if depth > self.pack.depth]:  # of a branch that is done with
            del stored[depth]
        stored[end] = tuple(part.detach().requires_grad_() for part in state)
        return out


class _TakeUpGradients(torch.autograd.Function):
    """Passes `out` through. Going back, it gives the state the gradients that its stored copy has gathered."""

    @staticmethod
    def forward(context: Any, out: Tensor, pop_stored: Callable[[], State], *state: Tensor) -> Tensor:
        context.pop_stored = pop_stored
        return out.view_as(out)

    @staticmethod
    def backward(context: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return grad_out, None, *(part.grad for part in context.pop_stored())
