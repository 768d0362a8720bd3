"""GRPO over several turns with a tool, and KTO, against TRL: `python -m benchmarks.agents`."""

import statistics

from benchmarks import race
from benchmarks.case import Case
from benchmarks.race import Entry
from workbench.machine import GIB, this_machine


def entries(on_cpu: bool) -> list[Entry]:
    """Without a GPU, a toy model only tries the benchmark out."""
    model, tasks, rows, new_tokens = ("qwen-toy", 1, 2, 2) if on_cpu else ("qwen-0.5b", 8, 8, 64)
    grpo = Case("torch", model, "random-48", "grpo", warm_up=1, timed=1, batch_size=tasks, new_tokens=new_tokens)
    warm_up, timed = (1, 1) if on_cpu else (4, 8)
    kto = Case("torch", model, "preference", "kto", warm_up, timed, batch_size=rows)
    # TRL is faster without checkpointing, and cuDNN's attention would plan anew for each length.
    tuned = {"dtype": "float32" if on_cpu else "bfloat16", "gradient_checkpointing": False, "cudnn_attention": False}
    liger = {"use_liger_kernel": not on_cpu}
    # All rollouts have one length, so padding would only cost TRL its flash attention. Without checkpointing a token
    # takes up to 3 MB, and a rollout has 2,752: a micro-batch of 8 may not fit in 80 GB, and one of 4 does.
    rollouts = tuned | {"pad_to_multiple_of": None, "micro_batch": 4}
    return [
        Entry(grpo, "ours_agents", {}),
        Entry(grpo, "trl_agents", rollouts),
        Entry(grpo, "trl_agents", rollouts | liger | {"micro_batch": 8}),
        Entry(grpo, "trl_agents", rollouts | liger | {"gradient_checkpointing": True}),  # its least memory
        Entry(grpo, "ours_agents", {"pack_tokens": 4096}),
        Entry(kto, "ours_agents", {}),
        Entry(kto, "trl_agents", tuned),
        *([] if on_cpu else [Entry(kto, "trl_agents", tuned | liger)]),
    ]


def main() -> None:
    arguments = race.parser(__doc__).parse_args()
    chosen = [each for each in entries(this_machine().on_cpu("torch")) if race.is_chosen(each.case, arguments)]
    results = []
    for entry, result in race.race(chosen, arguments):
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
