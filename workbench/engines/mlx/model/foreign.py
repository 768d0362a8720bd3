"""Quantized checkpoints that mlx-lm would misread: it takes GPTQ's packing for AWQ's, and FP8's bytes for numbers."""

from typing import Any

import mlx.core as mx

from workbench.engines.mlx.model.names import Named

_GPTQ_PARTS = (".qweight", ".qzeros", ".scales", ".g_idx")
_FP8_SCALES = (".weight_scale_inv", ".activation_scale")


def mlx_quantization(settings: dict[str, Any]) -> dict[str, Any]:
    """The keys of a config that describe the result of `readable`. `settings` is its `quantization_config`."""
    if settings.get("quant_method") == "gptq":
        return {"quantization": {"bits": settings["bits"], "group_size": settings["group_size"]}}
    return {"quantization_config": None} if _is_plain_fp8(settings) else {}


def readable(weights: Named, settings: dict[str, Any]) -> Named:
    if settings.get("quant_method") == "gptq":
        return _from_gptq(weights, settings)
    return _from_fp8(weights, settings.get("weight_block_size")) if _is_plain_fp8(settings) else weights


def _is_plain_fp8(settings: dict[str, Any]) -> bool:
    """With scales that are powers of two, it is mxfp8, which MLX reads."""
    return settings.get("quant_method") == "fp8" and settings.get("scale_fmt") != "ue8m0"


def _from_gptq(weights: Named, settings: dict[str, Any]) -> Named:
    """GPTQ: weight = scale · (code - zero). MLX: weight = scale · code + bias. Both pack along the inputs."""
    bits = settings["bits"]
    if settings.get("desc_act") or bits not in (2, 4, 8):
        raise ValueError("MLX has no layout for GPTQ with desc_act or in 3 bits")
    result = {name: array for name, array in weights.items() if not name.endswith(_GPTQ_PARTS)}
    for layer in (name.removesuffix(".qweight") for name in weights if name.endswith(".qweight")):
        scales = weights[f"{layer}.scales"].astype(mx.float32)  # (groups, outputs)
        packed = weights[f"{layer}.qzeros"].view(mx.uint32)[..., None]
        zeros = (packed >> mx.arange(0, 32, bits, dtype=mx.uint32)).flatten(1)
        if settings.get("checkpoint_format", "gptq") == "gptq":  # the first version stores each zero less one
            zeros = zeros + 1
        result[f"{layer}.weight"] = mx.contiguous(weights[f"{layer}.qweight"].view(mx.uint32).T)
        result[f"{layer}.scales"] = mx.contiguous(scales.T)
        result[f"{layer}.biases"] = mx.contiguous((-scales * (zeros & (2**bits - 1))).T)
    return result


def _from_fp8(weights: Named, block: list[int] | None) -> Named:
    """There is one scale for a matrix, or one for each block of it."""
    result = {name: array for name, array in weights.items() if not name.endswith(_FP8_SCALES)}
    for name, array in result.items():
        if (scales := weights.get(f"{name}_scale_inv")) is not None:
            if block and scales.ndim == 2:
                scales = mx.repeat(mx.repeat(scales, block[0], 0), block[1], 1)[: array.shape[0], : array.shape[1]]
            result[name] = mx.from_fp8(array, mx.float32) * scales
    return result
