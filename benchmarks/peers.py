"""The settings that are tried for each peer, the likeliest to win first. The last is the peer's defaults."""

from typing import Any

from benchmarks.case import Case
from workbench.machine import this_machine

Settings = dict[str, Any]


def sweep(case: Case) -> list[Settings]:
    machine = this_machine()
    on_cpu, long = machine.on_cpu(case.engine), case.workload in ("agent", "logs", "short-preamble")
    small_batches = long or (on_cpu and not _has_equal_lengths(case))
    # Where the chip has no bf16 arithmetic, bf16 is many times slower, so "defaults" get float32 there too.
    fast_bfloat16 = machine.bfloat16 and not (on_cpu and case.engine == "mlx")
    dtype = "bfloat16" if fast_bfloat16 else "float32"
    if case.task == "generate":
        tried: list[Settings] = []
    elif case.engine == "mlx":
        keep_buffers = {"clear_cache_threshold": machine.memory // 2}  # by default it frees them after every batch
        tried = [keep_buffers | {"micro_batch": size} for size in ((1, 2) if small_batches else (8, 4))]
    else:
        tried = _trl_on_cpu(case, fast_bfloat16) if on_cpu else _trl_on_gpu(case, long, machine.device == "cuda")
    return [{"dtype": dtype} | settings for settings in [*tried, {}]]


def unsloth_sweep(case: Case) -> list[Settings]:
    """Its own checkpointing moves layer inputs to main memory. A long sequence needs it, or the ordinary kind."""
    one_by_one = {"micro_batch": 1, "padding_free": False}
    if case.workload in ("preamble", "random-32768"):
        return [one_by_one | {"checkpointing": kind} for kind in ("unsloth", True)]
    fastest = one_by_one | {"checkpointing": False}  # two logs at once don't fit without checkpointing
    together = {"micro_batch": case.batch_size, "padding_free": True, "checkpointing": "unsloth"}
    return [fastest, fastest | {"padding_free": True}, together]


def _has_equal_lengths(case: Case) -> bool:
    return case.workload.startswith("random-")


def _trl_on_cpu(case: Case, has_bfloat16: bool) -> list[Settings]:
    plain = {"gradient_checkpointing": False, "pad_to_multiple_of": None}
    sizes = {"sft": (8, 4) if _has_equal_lengths(case) else (1, 2), "dpo": (1,), "grpo": (8, 2)}[case.task]
    tried = [plain | {"micro_batch": size} for size in sizes]
    if case.task == "sft":
        tried += [plain | {"micro_batch": max(sizes), "padding_free": True}]
    return tried + ([tried[0] | {"dtype": "float32"}] if has_bfloat16 else [])


def _trl_on_gpu(case: Case, long: bool, has_liger: bool) -> list[Settings]:
    plain: Settings = {"gradient_checkpointing": False}
    liger = {"use_liger_kernel": has_liger}
    flash = {"cudnn_attention": False}  # cuDNN's kernels are faster, but it plans anew for each length
    if long:
        few_lengths = plain | liger | {"pad_to_multiple_of": 512}
        return [few_lengths | {"micro_batch": size} for size in (8, 4, 2, 1)]
    if case.task == "grpo":
        return [plain | flash, plain | liger | flash]
    return [plain | liger, plain, *([plain | liger | flash | {"padding_free": True}] if case.task == "sft" else [])]
