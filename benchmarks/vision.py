"""Training on images against TRL, SFT over three epochs and a GRPO step: `python -m benchmarks.vision`."""

import dataclasses
from typing import Any

import numpy as np

from benchmarks import race, vision_workload
from benchmarks.case import Case
from benchmarks.race import Entry, Result
from workbench.machine import GIB, this_machine

TEXT = "random-24"  # a question of 16 tokens and an answer of 8
CPU_CASES = [
    Case("torch", vision_workload.SMOLVLM, TEXT, warm_up=0, timed=6, batch_size=2),
    Case("torch", vision_workload.SMOLVLM, TEXT, "grpo", warm_up=0, timed=1, batch_size=1, new_tokens=16),
]
GPU_CASES = [
    Case("torch", "qwen3-vl-2b", TEXT, warm_up=2, timed=12),
    Case("torch", "qwen3-vl-2b", TEXT, "grpo", warm_up=1, timed=1, batch_size=4, new_tokens=32),
]
TOY_CASES = [dataclasses.replace(case, model="qwen3-vl-toy", batch_size=1, new_tokens=4) for case in CPU_CASES]


def main() -> None:
    parser = race.parser(__doc__)
    parser.add_argument("--toy", action="store_true", help="try the benchmark out on a tiny Qwen3-VL")
    arguments = parser.parse_args()
    cases = TOY_CASES if arguments.toy else CPU_CASES if this_machine().on_cpu("torch") else GPU_CASES
    names = {
        dataclasses.replace(case, model=str(vision_workload.model(case.model))): str(case)
        for case in cases
        if race.is_chosen(case, arguments)
    }
    entries = []
    for case in names:
        vision_workload.first_adapter(case.model)
        entries.append(Entry(case, "ours_images", {}, "ours"))
        entries += [Entry(case, "trl_images", settings, "TRL", may_drop_out=True) for settings in _tried(case)]

    rows: dict[Case, list[Result]] = {case: [] for case in names}
    for entry, result in race.race(entries, arguments):
        if len(result["seconds"]) == entry.case.warm_up + entry.case.timed:
            result["total"] = sum(result["seconds"][entry.case.warm_up :])
        rows[entry.case].append(result)
        print(f"{names[entry.case]}  {entry.label} {entry.settings or ''}: {_outcome(result)}", flush=True)
        race.save(arguments.out / "vision.json", {names[case]: results for case, results in rows.items()})
    for case, (ours, *peers) in rows.items():
        best = min((peer for peer in peers if "total" in peer), key=lambda peer: peer["total"], default=None)
        if best and "total" in ours:
            gap = np.abs(np.subtract(ours["losses"], best["losses"])).max()
            alike = f"; losses differ by {gap:.1e}" if case.task == "sft" else ""  # GRPO's replies are drawn at random
            print(f"{names[case]}: {best['total'] / ours['total']:.2f}× TRL's best{alike}")


def _tried(case: Case) -> list[dict[str, Any]]:
    """The likeliest to win first. TRL refuses packing and padding-free batches with images."""
    machine = this_machine()
    plain = {"dtype": "bfloat16" if machine.bfloat16 else "float32", "gradient_checkpointing": False}
    if machine.on_cpu("torch"):
        return [plain | {"micro_batch": size} for size in ((8,) if case.task == "grpo" else (2, 1))]
    if case.task == "grpo":
        return [plain | {"micro_batch": 16}]
    return [plain | {"dataloader_num_workers": 4, "use_liger_kernel": liger} for liger in (True, False)]


def _outcome(result: Result) -> str:
    if "error" in result or "total" not in result:
        return result.get("error", "dropped out")
    steps = " ".join(f"{seconds:.2f}" for seconds in result["seconds"])
    return f"{result['total']:.2f} s, {result['peak_memory'] / GIB:.1f} GiB (steps: {steps})"


if __name__ == "__main__":
    main()
