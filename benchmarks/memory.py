"""Peak memory of one long sequence, with the peer at its leanest beside it: `python -m benchmarks.memory`."""

from typing import Any

from benchmarks import race
from benchmarks.case import Case
from benchmarks.race import Entry
from workbench.machine import GIB, choose_dtype, this_machine

LEANEST: dict[str, Any] = {"recompute": "all", "loss_chunk": 256}
LEANEST_CHUNK = {"torch": 2048, "mlx": 1024}  # smaller ones save little more memory
PEER_LEANEST: dict[str, dict[str, Any]] = {"torch": {"gradient_checkpointing": True}, "mlx": {"grad_checkpoint": True}}
# Model, length, our settings, and whether the peer runs too.
GPU_ROWS: list[tuple[str, int, dict[str, Any], bool]] = [
    ("qwen-0.5b", 16384, LEANEST, True),
    ("qwen-0.5b", 65536, LEANEST, True),
    ("qwen-3b", 1024, LEANEST | {"bits": 4}, False),
    ("qwen-3b", 4096, LEANEST | {"bits": 4}, True),
    ("qwen-3b", 32768, LEANEST | {"bits": 4}, True),
    ("qwen-7b", 8192, LEANEST | {"bits": 4}, False),
    ("qwen-7b", 12288, LEANEST | {"bits": 4}, False),
]
CPU_ROWS = [("smollm2", length, LEANEST, False) for length in (2048, 3072, 4096)]
# What lean settings and 4 bits cost in time: model, length, and the settings compared with the first.
Timed = tuple[str, int, list[dict[str, Any]]]
GPU_TIMED: Timed = ("qwen-3b", 8192, [{"recompute": "none"}, {"recompute": "none", "bits": 4}, LEANEST])
CPU_TIMED: Timed = ("smollm2", 1024, [{"recompute": "none"}, LEANEST])


def main() -> None:
    parser = race.parser(__doc__, memory_only=True)
    parser.add_argument("--part", choices=["memory", "time"], help="run only one of the two parts")
    arguments = parser.parse_args()
    sized, timed = [], []
    for engine in this_machine().engines:
        on_cpu = this_machine().on_cpu(engine)
        for model, length, settings, with_peer in CPU_ROWS if on_cpu else GPU_ROWS:
            # Two steps, since the optimizer's moments exist only after the first. A CPU has time for one.
            case = Case(engine, model, f"random-{length}", warm_up=int(not on_cpu), timed=1, batch_size=1)
            sized.append(_ours(case, settings))
            if with_peer:
                lean = PEER_LEANEST[engine] | {"dtype": choose_dtype("auto", engine), "bits": settings.get("bits")}
                liger = {"use_liger_kernel": True} if engine == "torch" and this_machine().device == "cuda" else {}
                sized.append(Entry(case, race.PEERS[engine], lean | liger))
        model, length, choices = CPU_TIMED if on_cpu else GPU_TIMED
        case = Case(engine, model, f"random-{length}", timed=1 if on_cpu else 3, batch_size=1)
        timed += [_ours(case, settings) for settings in choices]

    rows = []
    for part, entries, together in (("memory", sized, arguments.together), ("time", timed, 1)):
        chosen = [
            entry for entry in entries if race.is_chosen(entry.case, arguments) and arguments.part in (None, part)
        ]
        for entry, result in race.race(chosen, arguments, together):
            rows.append({"name": str(entry.case), "part": part} | result)
            race.save(arguments.out / "memory.json", rows)
            outcome = result.get("error") or f"{result['peak_memory'] / GIB:.2f} GiB"
            if part == "time" and "error" not in result:
                outcome += f", {sum(result['seconds'][1:]) / entry.case.timed:.3f} s a step"
            print(f"{entry.case}  {entry.contender} {entry.settings}: {outcome}", flush=True)


def _ours(case: Case, settings: dict[str, Any]) -> Entry:
    chunk = {"chunk_size": LEANEST_CHUNK[case.engine]} if settings["recompute"] == "all" else {}
    return Entry(case, "ours", settings | chunk)


if __name__ == "__main__":
    main()
