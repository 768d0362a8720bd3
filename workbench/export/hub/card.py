"""The README of an export or a dataset, with the front matter that the Hub reads. It holds no local path."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx2
import yaml
from huggingface_hub import ModelCard, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers

from workbench.evaluation import report, stored
from workbench.export.hub.usage import usage
from workbench.export.record import ADAPTERS, Export
from workbench.public_names import public_name

if TYPE_CHECKING:
    from workbench.export.tuned import Tuned


CARD, CURVE = "README.md", "loss.png"
_KINDS = {
    "peft": "A PEFT adapter for",
    "mlx": "An mlx-lm adapter for",
    "merged": "A tuned",
    "gguf": "A GGUF file of a tuned",
}
_SETTINGS = ["objective", "method", "bits", "batch_size", "lr", "schedule", "max_length"]
_SETTINGS += ["rope_scaling", "rope_factor", "engine", "dtype", "seed"]


def write_model_card(tuned: "Tuned", export: Export) -> None:
    run, settings, base = tuned.run, tuned.settings, public_name(export.base_model)
    is_adapter = export.format in ADAPTERS
    licence, processor = _licence(export.base_model), tuned.trained_on_images and tuned.renderer.processor
    front_matter = {
        # The Hub takes only its own ids here.
        "base_model": base if "/" in base and not settings.from_scratch else None,
        "library_name": "mlx" if export.is_for_mlx else "transformers" if export.format == "merged" else export.format,
        "pipeline_tag": "image-text-to-text"
        if tuned.renderer.takes_images and not export.is_for_mlx
        else "text-generation",
        "tags": ["finetune-workbench", settings.objective, settings.method],
        **licence,
    }
    last = tuned.step or (settings.patience and run.status().best_step)  # early stopping keeps the best weights
    metrics = [record for record in run.metrics() if not last or record["step"] <= last]
    facts = {
        "base model": f"{base} (its architecture and tokenizer only)" if settings.from_scratch else base,
        "licence": f"{licence['license']}, as the base model's" if licence else "see the base model's",
        "data": ", ".join(map(public_name, settings.data)),
        "steps": len(metrics),
        **({"rank": tuned.adapter.rank, "alpha": tuned.adapter.alpha} if tuned.adapter else {}),
        **({"vision": settings.vision, "image size": processor.size} if processor else {}),
        **{name.replace("_", " "): getattr(settings, name) for name in _SETTINGS},
    }
    summary = f"{_KINDS[export.format]} {_plain(base)}" + ("." if is_adapter else f", in {export.precision}.")
    sections = {
        "Use": usage(tuned, export),
        "Training": _table(facts) + _curve(metrics, export.folder),
        "Evaluation": report.markdown(evaluation) if (evaluation := stored.latest(run, tuned.step)) else "",
        "Verification": "\n".join(f"- {_plain(line)}" for line in export.verdict.splitlines()),
    }
    _write(export.folder, front_matter, run.name, f"{summary} Made with Fine-tune Workbench.", sections)


def write_data_card(folder: Path, name: str, counts: Mapping[str, int], facts: Mapping[str, object]) -> None:
    files = [{"split": part, "path": f"{part}.jsonl"} for part in counts]
    front_matter = {
        "task_categories": ["text-generation"],
        "configs": [{"config_name": "default", "data_files": files}],
    }
    rows = {f"{part} rows": count for part, count in counts.items()}
    summary = "Rows as chat templates and TRL take them, prepared with Fine-tune Workbench."
    _write(folder, front_matter, name, summary, {"Contents": _table(rows | dict(facts))})


def _write(folder: Path, front_matter: dict[str, Any], title: str, summary: str, sections: dict[str, str]) -> None:
    head = yaml.safe_dump({key: value for key, value in front_matter.items() if value}, sort_keys=False)
    parts = [f"---\n{head}---", f"# {_plain(title)}", summary]
    parts += [f"## {heading}\n\n{text}" for heading, text in sections.items() if text]
    (folder / CARD).write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _licence(model: str) -> dict[str, str]:
    """As the base model's own card gives it, where that can be had at once."""
    try:
        if Path(model).is_dir():
            text = Path(model, CARD).read_text(encoding="utf-8")
        else:
            answer = get_session().get(hf_hub_url(model, CARD), headers=build_hf_headers(), timeout=5)
            text = answer.raise_for_status().text
        given = ModelCard(text, ignore_metadata_errors=True).data.to_dict() if text.startswith("---") else {}
    except (OSError, ValueError, httpx2.HTTPError, yaml.YAMLError):
        return {}
    # A link to a file beside the base model's card would lead nowhere from ours.
    keys = ["license", "license_name"]
    if "://" in given.get("license_link", ""):
        keys.append("license_link")
    return {key: given[key] for key in keys if key in given} if "license" in given else {}


def _curve(metrics: list[dict[str, Any]], folder: Path) -> str:
    if not metrics:
        return ""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    name = "reward" if "reward" in metrics[0] else "loss"
    axes.plot([record["step"] for record in metrics], [record[name] for record in metrics], label="training", alpha=0.6)
    start = {"step": 0, f"val_{name}": metrics[0].get(f"start_val_{name}")}
    points = [(r["step"], r[f"val_{name}"]) for r in [start, *metrics] if r.get(f"val_{name}") is not None]
    if points:
        axes.plot(*zip(*points, strict=True), "o-", label="validation")
    axes.set(xlabel="step", ylabel=name)
    axes.legend()
    figure.savefig(folder / CURVE, dpi=120)
    return f"\n\n![The {name} at each step]({CURVE})"


def _table(facts: Mapping[str, object]) -> str:
    rows = [f"| {name} | {_plain(str(value))} |" for name, value in facts.items() if value not in (None, "")]
    return "\n".join(["| | |", "|---|---|", *rows])


def _plain(text: str) -> str:
    """Names come from files and people, and must not turn into links, images or HTML."""
    return re.sub(r"[\\`*\[\]<>|]", r"\\\g<0>", " ".join(text.split()))
