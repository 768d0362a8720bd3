"""What is trained, on which engine, in how much memory."""

from dataclasses import dataclass
from typing import Literal

from workbench.config.model import ModelConfig
from workbench.config.settings import Facts, Settings, setting
from workbench.errors import InputError

Packing = Literal["tree", "flat", "off"]
Recompute = Literal["auto", "none", "all", "alternate", "attention", "mlp", "full-layers", "sliding-layers"]


@dataclass(frozen=True, kw_only=True)
class MethodConfig(Settings):
    """Which weights are trained, and how."""

    title = "Method"

    method: Literal["lora", "dora", "full"] = setting(
        "lora", "Train a small adapter (LoRA, DoRA) or every weight.", sweep=True
    )
    rank: int = setting(
        16,
        "The adapter's size. More learns more, and takes more memory.",
        least=1,
        most=4096,
        sweep=True,
        adapter_only=True,
    )
    alpha: float | None = setting(
        None, "The adapter's scale is alpha ÷ rank. Default: twice the rank.", above=0, sweep=True
    )
    dropout: float = setting(
        0.0,
        "Share of the adapter's inputs that is dropped in training.",
        least=0,
        most=0.9,
        sweep=True,
        adapter_only=True,
    )
    targets: tuple[str, ...] = setting(
        (), "A kind of linear layer to adapt, such as q_proj. Default: all.", free_text=True, adapter_only=True
    )
    layers: int | None = setting(
        None, "Adapt only this many of the last layers. Default: all.", least=1, sweep=True, adapter_only=True
    )
    vision: Literal["frozen", "projector", "all"] = setting(
        "frozen", "What else a vision-language model trains: nothing, its projector, or that and its vision tower."
    )
    bits: Literal[4, 8] | None = setting(None, "Hold the base model in 4 or 8 bits (QLoRA).", sweep=True)
    quantize_embeddings: bool = setting(
        False, "Hold the embedding and the head in those bits too. Saves memory, and changes results a little."
    )
    start_from: str | None = setting(
        None, "An earlier run or an adapter folder whose weights this run starts from.", path=True
    )
    from_scratch: bool = setting(False, "Take only the model's config and tokenizer, and start from random weights.")
    weight_decay: float = setting(0.0, "AdamW's pull of the trained weights towards zero.", least=0, most=1, sweep=True)
    max_grad_norm: float = setting(
        1.0, "Longer gradients are shortened to this norm; 0 leaves them.", least=0, sweep=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.method == "full" and self.bits:
            raise InputError("--bits", "quantized weights can't be trained in full", "Drop it, or use --method lora.")
        if self.quantize_embeddings and not self.bits:
            raise InputError("--quantize-embeddings", "needs to know how many bits", "Add --bits 4 or --bits 8.")
        if self.from_scratch and self.method != "full":
            raise InputError("--from-scratch", "an adapter can't train random weights", "Add --method full.")
        if self.from_scratch and self.start_from:
            raise InputError("--from-scratch", "contradicts --start-from", "Give one of the two.")


@dataclass(frozen=True, kw_only=True)
class DeviceConfig(Settings):
    """How the work is done. None of this changes the result, beyond rounding."""

    title = "Speed and memory"
    shared_facts = Facts(resume=True)

    engine: Literal["auto", "mlx", "torch"] = setting("auto", "Auto: MLX on Apple silicon, PyTorch elsewhere.")
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "The dtype of the arithmetic. Auto: the fastest safe one."
    )
    packing: Packing = setting(
        "tree", "Tree computes shared prefixes once; flat packs without sharing; off runs one example at a time."
    )
    recompute: Recompute = setting(
        "auto", "What is computed again in the backward pass (gradient checkpointing), to save memory."
    )
    offload: bool = setting(
        True, "On an NVIDIA card, let layer inputs and the embedding wait in main memory where needed."
    )
    memory_limit: float | None = setting(None, "Most memory to use, in GiB. Default: a share of the device's.", above=0)
    memory_fraction: float = setting(0.85, "That share, where no limit is given.", above=0, most=1)
    pack_tokens: int | None = setting(
        None, "Most tokens in one pass through the model. Default: from the memory limit.", least=1
    )
    block_size: int | None = setting(None, "Tokens in a block of attention. Default: from the memory limit.", least=1)
    chunk_size: int | None = setting(None, "Tokens in a chunk of an MLP. Default: from the memory limit.", least=1)
    loss_chunk: int | None = setting(None, "Targets in a chunk of the loss. Default: from the memory limit.", least=1)
    compile: bool = setting(
        True, "Compile on MLX, and use cuDNN, our fused kernels and CUDA graphs on PyTorch, where that pays."
    )


@dataclass(frozen=True, kw_only=True)
class EngineConfig(DeviceConfig, MethodConfig, ModelConfig):
    """All that an engine is loaded from."""
