"""Whether memory grows during a long run of varying lengths, or during GRPO: `python -m benchmarks.growth`."""

from benchmarks import race
from benchmarks.case import Case
from benchmarks.race import Entry
from workbench.machine import GIB, this_machine


def main() -> None:
    parser = race.parser(__doc__, memory_only=True)
    parser.add_argument("--toy", action="store_true", help="use a model of two layers on a GPU too")
    arguments = parser.parse_args()
    cases = []
    for engine in this_machine().engines:
        model, size, new_tokens = ("qwen-toy", 1, 8) if this_machine().on_cpu(engine) else ("qwen-0.5b", 4, 32)
        model = "qwen-toy" if arguments.toy else model
        cases.append(Case(engine, model, "chat", warm_up=100, timed=900, batch_size=size))
        cases.append(Case(engine, model, "chat", "grpo", warm_up=5, timed=45, batch_size=size, new_tokens=new_tokens))
    entries, rows = [Entry(case, "ours", {}) for case in cases if race.is_chosen(case, arguments)], []
    for entry, result in race.race(entries, arguments, arguments.together):
        rows.append({"name": str(entry.case)} | result)
        race.save(arguments.out / "growth.json", rows)
        print(f"{entry.case}: {result.get('error') or _outcome(entry.case, result)}", flush=True)


def _outcome(case: Case, result: race.Result) -> str:
    """On a GPU, traces and plans for new shapes would show in the process's own memory."""
    steps = case.warm_up, (case.warm_up + case.timed) // 2, case.warm_up + case.timed
    peak, process = (
        ", ".join(f"{result[name][step - 1] / GIB:.2f}" for step in steps) for name in ("peaks", "process_peaks")
    )
    return f"after steps {steps}, a peak of {peak} GiB on the device and {process} GiB in the process"


if __name__ == "__main__":
    main()
