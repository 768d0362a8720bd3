"""The plain path: one sequence through the library's own forward pass."""

import inspect
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from workbench.engines.memory import Plan
from workbench.engines.torch.fast.stack import Forward, PackTensors
from workbench.engines.torch.images import EncodedImages
from workbench.engines.torch.model.overriding import checkpointed


def forward(model: nn.Module, batch: PackTensors, plan: Plan, seed: int) -> Forward:
    """As `Stack.forward`, by autograd."""
    if plan.config.dropout:
        torch.manual_seed(seed)
    with torch.enable_grad(), _recomputing(model, plan.recomputed(len(batch.tokens))):
        logprobs, _ = score(model, batch)
    return logprobs.detach(), lambda weights: logprobs.backward(-weights)


def score(model: nn.Module, batch: PackTensors) -> tuple[Tensor, Tensor]:
    """As `Stack.score`."""
    every = torch.log_softmax(_logits(model, batch), -1, dtype=torch.float32)
    logprobs = every.gather(1, batch.target_tokens[:, None])[:, 0]
    return logprobs, logprobs.detach() >= every.detach().amax(-1)


def with_images(model: nn.Module, tokens: Tensor, images: EncodedImages, **options: Any) -> Any:
    """The language model's output. `images` covers the rows of `tokens` end to end."""
    decoder = model.get_decoder()
    embedded = images.show(decoder.embed_tokens(tokens.flatten()), 0).unflatten(0, tokens.shape)
    if images.axes is not None:
        options["position_ids"] = images.axes.unflatten(1, tokens.shape)
    if len(images.features) > 1:
        filled = tokens.new_zeros(tokens.numel()).index_fill_(0, images.nodes, 1).bool().view_as(tokens)
        options |= {"visual_pos_masks": filled, "deepstack_visual_embeds": list(images.features[1:, images.rows])}
    return decoder(inputs_embeds=embedded, **options)


def _recomputing(model: nn.Module, modes: tuple[str, ...]) -> AbstractContextManager[None]:
    """Whole layers only."""
    layers = [module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]
    return checkpointed(layer for layer, mode in zip(layers, modes, strict=False) if mode != "none")


def _logits(model: nn.Module, batch: PackTensors) -> Tensor:
    tokens, nodes = batch.tokens[None], batch.target_nodes
    if batch.images:
        return model.lm_head(with_images(model, tokens, batch.images, use_cache=False).last_hidden_state[0, nodes])
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        return model(input_ids=tokens, use_cache=False, logits_to_keep=nodes).logits[0]
    return model(input_ids=tokens, use_cache=False).logits[0, nodes]
