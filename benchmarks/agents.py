"""GRPO over several turns with a tool, and KTO, against TRL: `python -m benchmarks.agents`."""

import statistics

from benchmarks import race
from benchmarks.case import Case
from benchmarks.race import Entry
from workbench.machine import GIB, this_machine


def entries(model: str, batch_size: int, new_tokens: int, dtype: str) -> list[Entry]:
    grpo = Case("torch", model, "random-48", "grpo", warm_up=1, timed=1, batch_size=batch_size, new_tokens=new_tokens)
    kto = Case("torch", model, "preference", "kto", warm_up=4, timed=8, batch_size=batch_size)
    # TRL is faster without checkpointing, and cuDNN's attention would plan anew for each length.
    tuned = {"dtype": dtype, "gradient_checkpointing": False, "cudnn_attention": False}
    return [
        Entry(grpo, "ours_agents", {}),
        Entry(grpo, "trl_agents", tuned | {"micro_batch": 8, "pad_to_multiple_of": None}),
        Entry(kto, "ours_agents", {}),
        Entry(kto, "trl_agents", tuned),
        Entry(grpo, "ours_agents", {"pack_tokens": 4096}),
        Entry(kto, "trl_agents", tuned | {"use_liger_kernel": dtype == "bfloat16"}),
    ]


def main() -> None:
    """Without a GPU, a toy model only tries the benchmark out."""
    arguments = race.parser(__doc__).parse_args()
    sizes = ("qwen-toy", 2, 4, "float32") if this_machine().on_cpu("torch") else ("qwen-0.5b", 8, 64, "bfloat16")
    results = []
    for entry, result in race.race(
        [each for each in entries(*sizes) if race.is_chosen(each.case, arguments)], arguments
    ):
        results.append({"name": str(entry.case)} | result)
        race.save(arguments.out / "agents.json", results)
        line = result.get("error")
        if not line:
            seconds = statistics.fmean(result["seconds"][entry.case.warm_up :])
            losses = [round(loss, 4) for loss in result["losses"]]
            line = f"{seconds:.3f} s a step, {result['peak_memory'] / GIB:.1f} GiB, losses {losses}"
        print(f"{entry.case}  {entry.contender} {entry.settings}: {line}", flush=True)


if __name__ == "__main__":
    main()
