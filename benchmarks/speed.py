"""Speed against TRL and mlx-lm on the same steps: `python -m benchmarks.speed`."""

import dataclasses
from pathlib import Path

import numpy as np

from benchmarks import peers, race, shapes
from benchmarks.case import GENERATIONS, RANK, Case
from benchmarks.race import Entry, Result
from benchmarks.workloads import prompt_of
from workbench.data.examples import Example
from workbench.data.packing import make_pack
from workbench.machine import GIB, EngineName, this_machine
from workbench.models import model_config
from workbench.models.architecture import Architecture

ENGINES: tuple[EngineName, ...] = ("torch", "mlx")
# On a CPU nothing compiles and a step takes many seconds, so the first counts too.
CPU_CASES = [
    *(Case(engine, "smollm2", workload, warm_up=0, timed=2) for workload in ("tools", "chat") for engine in ENGINES),
    *(Case(engine, "smollm2", "random-64", warm_up=0, timed=2) for engine in ENGINES),
    *(Case(engine, "smollm2", "chat", "generate", batch_size=1, timed=6, new_tokens=48) for engine in ENGINES),
    Case("torch", "smollm2", "preference", "dpo", warm_up=0, timed=2, batch_size=1),
    Case("torch", "smollm2", "chat", "grpo", warm_up=0, timed=2, batch_size=1, new_tokens=32),
]
GPU_CASES = [
    Case("torch", "qwen-0.5b", "chat", warm_up=8, timed=16),
    Case("torch", "qwen-0.5b", "agent", warm_up=3, timed=5),
    Case("torch", "qwen-0.5b", "random-1024", warm_up=2, timed=6),
    Case("torch", "qwen-3b", "tools", warm_up=4, timed=8),
    Case("torch", "qwen-3b", "agent", warm_up=2, timed=2),
    Case("torch", "qwen-0.5b", "preference", "dpo", warm_up=4, timed=8),
    Case("torch", "qwen-0.5b", "chat", "grpo", timed=2),
    Case("mlx", "qwen-0.5b", "agent", warm_up=2, timed=2, rehearsed=True),
    Case("mlx", "qwen-0.5b", "random-1024", warm_up=2, timed=6),
    *(Case(engine, "qwen-0.5b", "chat", "generate", batch_size=1, timed=2, new_tokens=128) for engine in ENGINES),
]
# Left alone, we use what memory the card has. These rows also run in less.
LEAN: dict[str, peers.Settings] = {
    "torch/qwen-3b/agent/sft": {"recompute": "alternate"},
    "torch/qwen-0.5b/chat/grpo": {"pack_tokens": 2048},
}


def main() -> None:
    parser = race.parser(__doc__)
    parser.add_argument("--ours-only", action="store_true", help="leave the peers out")
    arguments = parser.parse_args()
    cases = [case for case in CPU_CASES if this_machine().on_cpu(case.engine)]
    cases += [case for case in GPU_CASES if not this_machine().on_cpu(case.engine)]
    cases = [case for case in cases if race.is_chosen(case, arguments)]
    entries = [Entry(case, "matrix", {}) for case in {case.engine: case for case in cases}.values()]
    for case in cases:
        entries.append(Entry(case, "ours", {}, "ours"))
        if str(case) in LEAN:
            entries.append(Entry(case, "ours", LEAN[str(case)], "lean"))
        for settings in [] if arguments.ours_only else peers.sweep(case):
            label = "defaults" if settings.keys() == {"dtype"} else "tuned"
            entries.append(Entry(case, race.PEERS[case.engine], settings, label, may_drop_out=True))

    ceilings: dict[str, float] = {}
    rows: dict[Case, list[Result]] = {case: [] for case in cases}
    for entry, result in race.race(entries, arguments):
        if entry.contender == "matrix":
            ceilings[entry.case.engine] = result.get("flops", np.nan)
            continue
        result |= _metrics(entry, result, arguments.workloads, ceilings[entry.case.engine])
        rows[entry.case].append(result)
        print(f"{entry.case}  {_line(result)}", flush=True)
        summaries = [_summary(case, results, ceilings[case.engine]) for case, results in rows.items() if results]
        race.save(arguments.out / "speed.json", summaries)
    compared = [summary for summary in summaries if "ratio" in summary] if cases else []
    for summary in compared:
        print(f"{summary['name']}: {summary['ratio']:.2f}× the peer's best; losses differ by {summary['loss_gap']}")
    if compared:
        _plot(compared, arguments.out / "speed.png")


def _metrics(entry: Entry, result: Result, workloads: Path, ceiling: float) -> Result:
    """Over the timed steps; for a setting that dropped out, over the later half of those that it took."""
    if "error" in result:
        return {}
    case, taken = entry.case, len(result["seconds"])
    finished = taken == case.warm_up + case.timed
    counted = slice(case.warm_up if finished else taken // 2, taken)
    steps, seconds = case.steps(workloads)[counted], sum(result["seconds"][counted])
    metrics = {"finished": finished, "tokens_per_second": sum(_tokens(case, step) for step in steps) / seconds}
    if case.task == "sft":
        flops = sum(_flops(case, step, share=entry.contender == "ours") for step in steps)
        metrics["matrix_share"] = flops / seconds / ceiling
    return metrics


def _tokens(case: Case, examples: list[Example]) -> int:
    """Those that the examples hold, whether or not a contender computes each."""
    if case.task == "generate":
        return case.new_tokens
    if case.task == "grpo":
        return GENERATIONS * sum(len(prompt_of(example)) + case.new_tokens for example in examples)
    return sum(example.tokens for example in examples)


def _flops(case: Case, examples: list[Example], share: bool) -> float:
    """The products that a LoRA step needs: no padding, no recomputation, and the head on targets only."""
    shape, pack = Architecture.from_config(model_config(str(shapes.model(case.model)))), make_pack(examples, share)
    matrices = [size for layer in shape.layers for size in (layer.attention | layer.mlp).values()]
    per_token = sum(4 * outputs * inputs + 6 * RANK * (outputs + inputs) for outputs, inputs in matrices)
    per_pair = sum(12 * layer.attention["o_proj"][1] for layer in shape.layers)
    pairs, targets = int(pack.positions.sum(dtype=np.int64)) + len(pack.tokens), len(pack.target_nodes)
    return per_token * len(pack.tokens) + per_pair * pairs + 4 * shape.vocabulary * shape.hidden * targets


def _summary(case: Case, results: list[Result], ceiling: float) -> Result:
    summary = {"name": str(case), "case": dataclasses.asdict(case), "matrix_flops": ceiling, "results": results}
    ours, finished = results[0], [peer for peer in results if peer["contender"] != "ours" and peer.get("finished")]
    if not (finished and ours.get("finished")):
        return summary
    best = max(finished, key=lambda result: result["tokens_per_second"])
    same_work = case.task in ("sft", "dpo")  # GRPO's replies are sampled at random
    gap = round(float(np.abs(np.subtract(ours["losses"], best["losses"])).max()), 5) if same_work else None
    return summary | {"best": best, "ratio": ours["tokens_per_second"] / best["tokens_per_second"], "loss_gap": gap}


def _line(result: Result) -> str:
    name = f"{result['contender']} {result['settings'] or ''}"
    if "error" in result:
        return f"{name}: {result['error']}"
    share = f", {result['matrix_share']:.0%} of the matrix throughput" if "matrix_share" in result else ""
    return (
        f"{name}: {result['tokens_per_second']:,.0f} tokens/s{share}, {result['peak_memory'] / GIB:.1f} GiB, "
        f"first step after {result['first_step_after']:.0f} s{'' if result['finished'] else ' (dropped out)'}"
    )


def _plot(summaries: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 2 * len(summaries)), layout="constrained")
    for (bars, curves), summary in zip(figure.subplots(len(summaries), 2, squeeze=False), summaries, strict=True):
        ours, defaults = summary["results"][0], summary["results"][-1]
        shown = {"peer, defaults": defaults, "peer, best": summary["best"], "ours": ours}
        speeds = [result.get("tokens_per_second", 0) for result in shown.values()]
        bars.bar_label(bars.barh(list(shown), speeds, color=["#ccc", "#888", "#0d9488"]), fmt="{:,.0f}")
        bars.set(title=f"{summary['name']}: {summary['ratio']:.1f}×", xlabel="tokens a second", xmargin=0.15)
        if summary["loss_gap"] is None:
            curves.set_axis_off()
        else:
            curves.plot(summary["best"]["losses"], "o", color="#888", label="peer")
            curves.plot(ours["losses"], color="#0d9488", label="ours")
            curves.set(xlabel="step", ylabel="loss")
            curves.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
