"""Current models that are worth suggesting, and which of them fit a machine."""

from typing import NamedTuple

from workbench.machine import Machine

_SHARE_FOR_WEIGHTS = 0.45  # of the memory; the rest is for sequences, the adapter and its optimizer
_MOST_ON_A_CPU = 1  # billions of parameters. Larger ones may fit, but take days
# Bytes for each parameter in bf16, in a 4-bit copy, and under --bits 4, which leaves the embeddings as they are.
_IN_16_BITS, _IN_A_COPY, _IN_4_BITS = 2, 0.57, 0.65


class _Model(NamedTuple):
    name: str
    billions: float  # of parameters
    mlx_copy: str | None = None  # mlx-community's, in 4 bits
    images: bool = False


_MODELS = [
    _Model("HuggingFaceTB/SmolLM2-135M-Instruct", 0.135),
    _Model("HuggingFaceTB/SmolVLM-256M-Instruct", 0.256, images=True),
    _Model("ibm-granite/granite-4.0-350m", 0.35),
    _Model("Qwen/Qwen3-0.6B", 0.6),
    _Model("Qwen/Qwen3.5-0.8B", 0.87, images=True),
    _Model("LiquidAI/LFM2.5-1.2B-Instruct", 1.2, "mlx-community/LFM2.5-1.2B-Instruct-4bit"),
    _Model("Qwen/Qwen3-1.7B", 1.7, "mlx-community/Qwen3-1.7B-4bit"),
    _Model("Qwen/Qwen3.5-2B", 2.3, "mlx-community/Qwen3.5-2B-4bit", images=True),
    _Model("HuggingFaceTB/SmolLM3-3B", 3.1, "mlx-community/SmolLM3-3B-4bit"),
    _Model("Qwen/Qwen3-4B-Instruct-2507", 4.0, "mlx-community/Qwen3-4B-Instruct-2507-4bit"),
    _Model("Qwen/Qwen3.5-4B", 4.7, "mlx-community/Qwen3.5-4B-4bit", images=True),
    _Model("google/gemma-4-E2B-it", 5.1, "mlx-community/gemma-4-e2b-it-4bit"),
    _Model("Qwen/Qwen2.5-Coder-7B-Instruct", 7.6, "mlx-community/Qwen2.5-Coder-7B-Instruct-4bit"),
    _Model("Qwen/Qwen3.5-9B", 9.7, "mlx-community/Qwen3.5-9B-4bit", images=True),
    _Model("Qwen/Qwen3-14B", 14.8, "mlx-community/Qwen3-14B-4bit"),
]


def suggestions(machine: Machine) -> dict[str, list[str]]:
    """The models that fit, smallest first, each with a few words. A Mac gets ready 4-bit copies."""
    room, found = machine.memory * _SHARE_FOR_WEIGHTS / 1e9, {}
    has_copies = machine.device == "apple" and "mlx" in machine.engines
    for model in _MODELS:
        if machine.device == "cpu" and model.billions > _MOST_ON_A_CPU:
            continue
        words = ["images"] if model.images else []
        if model.billions * _IN_16_BITS <= room:
            found[model.name] = [*words, "fits"]
        elif model.billions * _IN_4_BITS <= room and not has_copies:
            found[model.name] = [*words, "fits in 4 bits"]
        if has_copies and model.mlx_copy and model.billions * _IN_A_COPY <= room:
            found[model.mlx_copy] = [*words, "fits"]
    return found


def four_bit_copy(model: str) -> str | None:
    """The copy that MLX has already quantized, where one is known."""
    return next((known.mlx_copy for known in _MODELS if known.name == model), None)
