"""Loading the frozen model with transformers."""

import json
import logging
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from transformers.pytorch_utils import Conv1D

from workbench.config.engine import EngineConfig
from workbench.data.images.processor import takes_images
from workbench.engines.adapter import layer_index
from workbench.engines.torch.model.experts import QuantizedExperts, quantizing_experts
from workbench.engines.torch.model.quantized import QuantizedLinear, bitsandbytes_config, replace_quantized
from workbench.errors import InputError
from workbench.models import text_config
from workbench.models.architecture import Architecture
from workbench.models.model_code import require_consent
from workbench.models.vision import part_of

log = logging.getLogger(__name__)
_NOT_QUANTIZED = ["lm_head", "model.visual", "model.vision_model", "model.connector"]


def load_model(config: EngineConfig, folder: Path, described: dict[str, Any], device: torch.device) -> nn.Module:
    transformers.logging.disable_progress_bar()
    model_type, dtype = described.get("model_type"), getattr(torch, config.dtype)
    if "quantization" in described:
        raise InputError(config.model, "is quantized for MLX", "Use --engine mlx, or the unquantized model.")
    sees = takes_images(described)
    known = sees or model_type in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if known:
        config_class = transformers.CONFIG_MAPPING[model_type]
    elif "AutoModelForCausalLM" in described.get("auto_map", ()):
        require_consent(config.model, folder)
        config_class = type(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True))
    else:
        what = f"transformers knows no causal language model of the type {model_type!r}"
        raise InputError(config.model, what, "Choose another model, or upgrade transformers.")
    maker = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    settings = config_class.from_dict(json.loads(json.dumps(described)))
    if config.from_scratch:
        torch.manual_seed(config.seed)
        return _frozen(maker.from_config(settings, dtype=dtype, trust_remote_code=not known).to(device))

    options = {"config": settings, "dtype": dtype, "device_map": device, "use_safetensors": True}
    options["trust_remote_code"] = not known
    options["use_kernels"] = False  # else transformers downloads code from the Hub, and runs it
    if config.bits and "quantization_config" not in described:
        options["quantization_config"] = bitsandbytes_config(config.bits, dtype)
        if sees:
            options["quantization_config"].llm_int8_skip_modules = _NOT_QUANTIZED
    bits = _bits_of_experts(config, Architecture.from_config(described))
    try:
        with quantizing_experts(bits) if bits else nullcontext() as install_experts:
            model, report = maker.from_pretrained(folder, output_loading_info=True, **options)
    except (SafetensorError, OSError) as error:
        raise InputError(config.model, f"its weights can't be read ({error})", "Download them again.") from None
    except ImportError as error:
        raise InputError(config.model, f"needs another package ({error})", "Install it.") from None
    if report["missing_keys"]:  # transformers would leave them random
        what = f"its files lack {len(report['missing_keys'])} weights, such as {min(report['missing_keys'])}"
        raise InputError(config.model, what, "Download it again, or choose a causal language model.")
    replace_quantized(model, dtype)
    if install_experts:
        install_experts(model)
    return _frozen(model)


def _bits_of_experts(config: EngineConfig, architecture: Architecture) -> int | None:
    if not (config.bits and any(layer.experts for layer in architecture.layers)):
        return None
    if not architecture.torch_quantizes_experts:
        log.warning("On PyTorch, this model's stacked experts stay unquantized.")
        return None
    return config.bits


def linear_layers(model: nn.Module, sees: bool) -> dict[str, nn.Module]:
    """Those inside the language model's layers, and the tower's and projector's, in their order."""
    inside = set(model.get_decoder().modules())
    inside -= {layer for module in inside if isinstance(module, QuantizedExperts) for layer in module.modules()}
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D | QuantizedLinear)
        and ((module in inside and layer_index(name) is not None) or (sees and part_of(name) != "language"))
    }


def matrix(layer: nn.Module) -> torch.Tensor:
    """A linear layer's weight as (outputs, inputs)."""
    if isinstance(layer, QuantizedLinear):
        return layer.dequantize()
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def matrix_shape(layer: nn.Module) -> tuple[int, int]:
    outputs, inputs = layer.shape if isinstance(layer, QuantizedLinear) else matrix(layer).shape
    return outputs, inputs


def save_model(model: nn.Module, masters: dict[str, torch.Tensor], described: dict[str, Any], folder: Path) -> None:
    stored = [config.get(key) for config in (described, text_config(described)) for key in ("dtype", "torch_dtype")]
    dtype = next(filter(None, stored), "float32")
    state, weights = model.state_dict(), {name: one.data for name, one in model.named_parameters()} | masters
    for name in dict(model.named_parameters(remove_duplicate=False)).keys() - weights.keys():
        del state[name]  # tied to another
    state |= {name: weight.to("cpu", getattr(torch, dtype), copy=True) for name, weight in weights.items()}
    model.save_pretrained(folder, state_dict=state)
    saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(saved | {"dtype": dtype}, indent=2) + "\n")


def _frozen(model: nn.Module) -> nn.Module:
    # In evaluation mode throughout: a model's own dropout would make the two engines differ.
    return model.eval().requires_grad_(False)
