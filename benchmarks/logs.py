"""Agent logs and long sequences, in much and in little memory, against Unsloth: `python -m benchmarks.logs`."""

from pathlib import Path
from typing import Any

from benchmarks import peers, race
from benchmarks.case import Case
from benchmarks.race import Entry
from workbench.machine import this_machine

SMALL: dict[str, Any] = {"bits": 4, "memory_limit": 10}
SMALLEST = SMALL | {"quantize_embeddings": True}
# A case, each of our settings for it, and what the peer's settings start from, or None to leave it out.
Row = tuple[Case, list[dict[str, Any]], dict[str, Any] | None]
GPU_ROWS: list[Row] = [
    (Case("torch", "qwen-3b", "logs", warm_up=10, timed=10, batch_size=2), [{}], {}),
    (Case("torch", "qwen-3b", "preamble", timed=1), [SMALL, {"bits": 4}], {"bits": 4}),
    (Case("torch", "qwen-7b", "random-32768", timed=1, batch_size=1), [SMALL], {"bits": 4}),
    (Case("torch", "qwen3.5-2b", "random-4096", warm_up=2, timed=4, batch_size=1), [{}], None),
    (Case("torch", "qwen3.5-4b", "random-65536", timed=1, batch_size=1), [SMALL], None),
    (Case("mlx", "qwen-3b", "preamble", timed=1, rehearsed=True), [SMALL], None),
    (Case("mlx", "qwen-7b", "random-32768", timed=1, batch_size=1), [SMALLEST], None),
    (Case("mlx", "qwen3.5-4b", "random-65536", timed=1, batch_size=1), [SMALLEST], None),
]
# Passes of 512 tokens, so that the preamble is shared from piece to piece, as on a small machine.
CPU_ROWS: list[Row] = [
    (Case(engine, "smollm2", "short-preamble", warm_up=0, timed=1), [{}, {"pack_tokens": 512}], {})
    for engine in ("torch", "mlx")
]


def main() -> None:
    parser = race.parser(__doc__)
    parser.add_argument("--ours-only", action="store_true", help="leave the peers out")
    parser.add_argument("--checkout", type=Path, help="another version of this project, to run beside this one")
    arguments = parser.parse_args()
    rows = [row for row in CPU_ROWS if this_machine().on_cpu(row[0].engine)]
    rows += [row for row in GPU_ROWS if not this_machine().on_cpu(row[0].engine)]
    entries = []
    for case, choices, for_peer in (row for row in rows if race.is_chosen(row[0], arguments)):
        entries += [Entry(case, "ours", settings) for settings in choices]
        if arguments.checkout:
            entries.append(Entry(case, "ours", choices[0], checkout=arguments.checkout))
        if for_peer is not None and not arguments.ours_only:
            entries += _peer_entries(case, for_peer)
    results = []
    for entry, result in race.race(entries, arguments):
        results.append({"name": str(entry.case)} | result)
        race.save(arguments.out / "logs.json", results)
        print(race.describe(entry, result, arguments.workloads), flush=True)


def _peer_entries(case: Case, common: dict[str, Any]) -> list[Entry]:
    if this_machine().device == "cuda":
        name, tried = "unsloth", peers.unsloth_sweep(case)
    else:
        name, tried = race.PEERS[case.engine], peers.sweep(case)
    return [Entry(case, name, common | settings, may_drop_out=True) for settings in tried]


if __name__ == "__main__":
    main()
