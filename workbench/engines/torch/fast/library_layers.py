"""The general fast path: transformers' own decoder layers, with our attention behind its `AttentionInterface`."""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from workbench.engines.torch.compat import attention_implementation
from workbench.engines.torch.fast.layers import Context, Layer
from workbench.engines.torch.model.overriding import overridden

# Under the first name transformers builds no mask. Under the second it passes the window in the mask's place.
_TREE, _PROBE = "workbench_tree", "workbench_probe"
_attention: ContextVar[Callable[..., Tensor]] = ContextVar("attention")


def _dispatch(module: nn.Module, *arguments: Any, **options: Any) -> tuple[Tensor, None]:
    return _attention.get()(*arguments, **options), None


AttentionInterface.register(_TREE, _dispatch)
AttentionInterface.register(_PROBE, _dispatch)
AttentionMaskInterface.register(_PROBE, lambda **given: given.get("local_size"))


class Arguments(NamedTuple):
    """What the decoder passes to a layer after the hidden states."""

    positional: tuple[Any, ...]
    named: dict[str, Any]


class _Enough(Exception):
    """Ends the decoder's forward pass early."""


class LibraryLayer(Layer):
    """The whole layer runs in `mix`."""

    def __init__(self, module: nn.Module, config: Any) -> None:
        self.module, self.kind, self._config = module, "full", config
        self.returns_tuple = False

    def mix(self, x: Tensor, context: Context, wanted: Tensor | None = None) -> Tensor:
        def attend(queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Tensor:
            # transformers gives (1, heads, tokens, size), and takes (1, tokens, heads, size).
            queries, keys, values = (part[0].transpose(0, 1).to(x.dtype) for part in (queries, keys, values))
            size = values.shape[-1]
            if size < self.head_size:  # the kernels want values as wide as keys
                values = functional.pad(values, (0, self.head_size - size))
            return context.attend(self, queries, keys, values)[None, ..., :size].contiguous()

        arguments: Arguments = context.inputs(self)
        _attention.set(attend)
        with attention_implementation(self._config, _TREE):
            out = self.module(x[None], *arguments.positional, **arguments.named)
        _attention.set(_not_running)  # or the context would outlive its pack
        out = (out[0] if self.returns_tuple else out)[0]
        return out if wanted is None else out.index_select(0, wanted)

    def feed(self, x: Tensor, again: bool = False) -> Tensor:
        return x.view_as(x)

    def learn(self, queries: Tensor, window: int | None, options: dict[str, Any]) -> None:
        """From the layer's call of its attention."""
        self.head_size, self.window, self.kind = queries.shape[-1], window, "sliding" if window else "full"
        self.scale = options.get("scaling") or self.head_size**-0.5
        self.softcap, self.sinks = options.get("softcap"), options.get("s_aux")


class LibraryDecoderParts:
    """Runs the library's decoder with its layers switched off, to get what it computes around them."""

    def __init__(self, decoder: nn.Module, modules: list[nn.Module]) -> None:
        self._decoder = decoder
        self.layers = [LibraryLayer(module, decoder.config) for module in modules]
        self._probe()

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        found = []

        def stop(hidden_states: Tensor, *_: Any, **__: Any) -> None:
            found.append(hidden_states[0])
            raise _Enough

        with overridden({self.layers[0].module: stop}), contextlib.suppress(_Enough):
            self._run(tokens, positions, _TREE)
        return found[0]

    @torch.no_grad()
    def layer_inputs(self, tokens: Tensor, positions: Tensor) -> Callable[[Layer], Arguments]:
        found: dict[Layer, Arguments] = {}

        def recorder(layer: LibraryLayer) -> Callable[..., Any]:
            def record(hidden_states: Tensor, *positional: Any, **named: Any) -> Any:
                found[layer] = Arguments(positional, named)
                if layer is self.layers[-1]:
                    raise _Enough
                return (hidden_states,) if layer.returns_tuple else hidden_states

            return record

        with overridden({layer.module: recorder(layer) for layer in self.layers}), contextlib.suppress(_Enough):
            self._run(tokens, positions, _TREE)
        return found.__getitem__

    @torch.no_grad()
    def _probe(self) -> None:
        """Two tokens show each layer's window and scale, and that it attends once through the interface."""
        calls: list[tuple[Tensor, int | None, dict[str, Any]]] = []

        def attend(queries: Tensor, _: Tensor, values: Tensor, attention_mask: Any = None, **options: Any) -> Tensor:
            calls.append((queries, attention_mask, options))
            return queries.new_zeros(1, 2, queries.shape[1], values.shape[-1])

        def observer(layer: LibraryLayer) -> Callable[..., Any]:
            forward = layer.module.forward

            def observe(*positional: Any, **named: Any) -> Any:
                out = forward(*positional, **named)
                if len(calls) != 1:
                    raise NotImplementedError("a layer doesn't attend through transformers' AttentionInterface")
                layer.returns_tuple = isinstance(out, tuple)
                layer.learn(*calls.pop())
                return out

            return observe

        _attention.set(attend)
        tokens = torch.arange(2, device=self._decoder.device)
        with overridden({layer.module: observer(layer) for layer in self.layers}):
            self._run(tokens, tokens, _PROBE)

    def _run(self, tokens: Tensor, positions: Tensor, implementation: str) -> None:
        with attention_implementation(self._decoder.config, implementation):
            self._decoder(input_ids=tokens[None], position_ids=positions[None], use_cache=False)


def _not_running(*_: Any, **__: Any) -> Tensor:
    raise RuntimeError("tree attention was called outside a layer of the fast path")
