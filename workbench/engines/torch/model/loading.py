"""Loading the frozen model with transformers."""

import copy
import json
import logging
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from workbench.config.engine import EngineConfig
from workbench.engines.adapter import layer_index
from workbench.engines.torch.model.experts import QuantizedExperts, quantizing_experts
from workbench.engines.torch.model.quantized import QuantizedLinear, bitsandbytes_config, replace_quantized
from workbench.errors import InputError
from workbench.models import text_config
from workbench.models.architecture import Architecture
from workbench.models.families.family import Family
from workbench.models.model_code import require_consent
from workbench.models.stored import quantization, with_mxfp4_unpacked, with_true_index
from workbench.models.vision import part_of

log = logging.getLogger(__name__)
_NOT_QUANTIZED = ["lm_head", r"model\.(?!(language|text)_model\.layers\.).*"]  # all but the language model's layers


def require_known(model: str, family: Family) -> None:
    """Refuse a model for which transformers has no class. Needs no weights."""
    if not (_auto_class(family) or "AutoModelForCausalLM" in family.config.get("auto_map", ())):
        what = f"transformers knows no causal language model of the type {family.config.get('model_type')!r}"
        raise InputError(model, what, "Choose another model, or upgrade transformers.")


def load_model(config: EngineConfig, folder: Path, architecture: Architecture, device: torch.device) -> nn.Module:
    """The model, frozen, in the run's dtype and bits."""
    transformers.logging.disable_progress_bar()
    try:
        return _frozen(_load(config, folder, architecture, device))
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except (SafetensorError, OSError) as error:
        raise InputError(config.model, f"its weights can't be read ({error})", "Download them again.") from None
    except ImportError as error:
        raise InputError(config.model, f"needs another package ({error})", "Install it.") from None
    except Exception as error:  # a config or a checkpoint that is odd can fail in any way
        if "memory" in str(error).lower():  # the engine's guard knows each device's words for it
            raise
        what = f"transformers can't load it ({type(error).__name__}: {' '.join(str(error).split())[:200]})"
        raise InputError(config.model, what, "Check that its files are whole, or try --engine mlx.") from error


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]


def _auto_class(family: Family) -> Any:
    """None for a model that needs its own code."""
    names, model_type = transformers.models.auto.modeling_auto, family.config.get("model_type")
    if family.nested and model_type in names.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM if model_type in names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else None


def _load(config: EngineConfig, folder: Path, architecture: Architecture, device: torch.device) -> nn.Module:
    family, dtype = architecture.family, getattr(torch, config.dtype)
    known_class = _auto_class(family)
    if known_class:
        config_class = transformers.CONFIG_MAPPING[family.config["model_type"]]
    else:
        require_consent(config.model, folder)
        config_class = type(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True))
    auto_class = known_class or transformers.AutoModelForCausalLM
    settings = config_class.from_dict(copy.deepcopy(with_mxfp4_unpacked(family.config)))
    options = {"config": settings, "dtype": dtype, "trust_remote_code": not known_class}
    if family.attention_softcap:  # which the default attention leaves out
        options["attn_implementation"] = "eager"
    if config.from_scratch:
        torch.manual_seed(config.seed)
        return auto_class.from_config(**options).to(device)

    # With `use_kernels`, transformers would download code from the Hub, and run it.
    options |= {"device_map": device, "use_safetensors": True, "use_kernels": False}
    if quantization(family.config).get("quant_method") == "fp8":  # its own layers have no backward pass
        options["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
    elif config.bits and not quantization(family.config):
        options["quantization_config"] = bitsandbytes_config(config.bits, dtype)
        if family.nested:
            options["quantization_config"].llm_int8_skip_modules = _NOT_QUANTIZED
    bits = _bits_of_experts(config, architecture)
    with quantizing_experts(bits) if bits else nullcontext() as install_experts, with_true_index(folder) as readable:
        model, report = auto_class.from_pretrained(readable, output_loading_info=True, **options)
    if report["missing_keys"]:  # transformers would leave them random
        what = f"its files lack {len(report['missing_keys'])} weights, such as {min(report['missing_keys'])}"
        raise InputError(config.model, what, "Download it again, or choose a causal language model.")
    replace_quantized(model, dtype)
    if install_experts:
        install_experts(model)
    return model


def _bits_of_experts(config: EngineConfig, architecture: Architecture) -> int | None:
    if not (config.bits and any(layer.experts for layer in architecture.layers)):
        return None
    if not architecture.torch_quantizes_experts:
        log.warning("On PyTorch, this model's stacked experts stay unquantized.")
        return None
    return config.bits


def linear_layers(model: nn.Module, has_tower: bool) -> dict[str, nn.Module]:
    """Those inside the language model's layers, and the tower's and projector's, in their order."""
    inside = set(model.get_decoder().modules())
    inside -= {layer for module in inside if isinstance(module, QuantizedExperts) for layer in module.modules()}
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D | QuantizedLinear)
        and ((module in inside and layer_index(name) is not None) or (has_tower and part_of(name) != "language"))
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
    state, weights = model.state_dict(), {name: weight.data for name, weight in model.named_parameters()} | masters
    for name in dict(model.named_parameters(remove_duplicate=False)).keys() - weights.keys():
        del state[name]  # tied to another
    state |= {name: weight.to("cpu", getattr(torch, dtype), copy=True) for name, weight in weights.items()}
    model.save_pretrained(folder, state_dict=state)
    saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(saved | {"dtype": dtype}, indent=2) + "\n")


def _frozen(model: nn.Module) -> nn.Module:
    # In evaluation mode throughout: a model's own dropout would make the two engines differ.
    return model.eval().requires_grad_(False)
