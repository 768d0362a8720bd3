"""The fit check's estimate against the measured peak, over models, lengths and engines: `python -m benchmarks.fit`."""

from typing import Any

from benchmarks import race, shapes
from benchmarks.case import RANK, Case
from benchmarks.race import Entry
from workbench.config.train import TrainConfig
from workbench.machine import GIB, this_machine
from workbench.runs.preflight.fit_check import advise

TOLERANCE = 0.15
# Model, length, sequences in a step, and settings.
Row = tuple[str, int, int, dict[str, Any]]
GPU_ROWS: list[Row] = [
    ("qwen-0.5b", 1024, 1, {}),
    ("qwen-0.5b", 1024, 8, {}),
    ("qwen-0.5b", 8192, 1, {}),
    ("qwen-0.5b", 32768, 1, {"memory_limit": 10}),
    ("qwen-0.5b", 2048, 1, {"method": "full"}),
    ("qwen-3b", 1024, 1, {}),
    ("qwen-3b", 4096, 1, {"recompute": "all"}),
    ("qwen-3b", 4096, 1, {"bits": 4}),
    ("qwen-3b", 16384, 1, {"bits": 4, "memory_limit": 10}),
    ("qwen-7b", 4096, 1, {"bits": 4, "memory_limit": 10}),
]
CPU_ROWS: list[Row] = [
    ("smollm2", 128, 1, {}),
    ("smollm2", 256, 3, {}),
    ("smollm2", 384, 1, {"bits": 4}),
    ("smollm2", 1024, 1, {"recompute": "all"}),
    ("smollm2", 128, 1, {"method": "full"}),
    ("qwen-0.5b", 128, 1, {}),
]


def main() -> None:
    arguments = race.parser(__doc__, memory_only=True).parse_args()
    entries = [
        # Two steps, since the optimizer's moments exist only after the first.
        Entry(case, "ours", settings)
        for engine in this_machine().engines
        for model, length, batch_size, settings in (CPU_ROWS if this_machine().on_cpu(engine) else GPU_ROWS)
        if race.is_chosen(case := Case(engine, model, f"random-{length}", timed=1, batch_size=batch_size), arguments)
    ]
    rows, within = [], 0
    for entry, result in race.race(entries, arguments, arguments.together):
        estimate = estimated(entry)
        rows.append({"name": str(entry.case), "batch_size": entry.case.batch_size, "estimate": estimate} | result)
        race.save(arguments.out / "fit.json", rows)
        if not (outcome := result.get("error")):
            error = estimate / result["peak_memory"] - 1
            within += abs(error) <= TOLERANCE
            outcome = f"measured {result['peak_memory'] / GIB:.2f} GiB, {error:+.0%}"
        row = f"{entry.case} × {entry.case.batch_size} {entry.settings or ''}"
        print(f"{row}: estimated {estimate / GIB:.2f} GiB, {outcome}", flush=True)
    print(f"{within} of {len(rows)} estimates are within {TOLERANCE:.0%}.")


def estimated(entry: Entry) -> int:
    case, length = entry.case, int(entry.case.workload.removeprefix("random-"))
    values = {"model": shapes.model(case.model), "engine": case.engine, "rank": RANK, "batch_size": case.batch_size}
    return advise(TrainConfig.from_dict(values | {"max_length": length} | entry.settings), length).memory


if __name__ == "__main__":
    main()
