"""What is asked of an export, and the record that it carries of how it was made and checked."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from workbench.checksums import checksums_of, differing
from workbench.config.settings import Settings, setting
from workbench.errors import Damaged
from workbench.paths import home
from workbench.storage import read_versioned, write_versioned

RECORD, FORMAT_VERSION = "export.json", 1
GGUF_FILE = "model.gguf"
Format = Literal["peft", "mlx", "merged", "gguf"]
Precision = Literal["auto", "f32", "bf16", "f16", "mlx-8bit", "mlx-4bit", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"]
ADAPTERS = ("peft", "mlx")
PRECISIONS: dict[str, tuple[str, ...]] = {
    "peft": ("auto",),
    "mlx": ("auto",),
    "merged": ("auto", "f32", "bf16", "mlx-8bit", "mlx-4bit"),
    "gguf": ("auto", "f32", "bf16", "f16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"),
}


@dataclass(frozen=True, kw_only=True)
class ExportConfig(Settings):
    title = "Export"

    format: Format | None = setting(
        None, "An adapter for PEFT or mlx-lm, or the whole model. Default: peft; merged after full fine-tuning."
    )
    precision: Precision = setting("auto", "The dtype of a whole model. Auto: the base model's.")
    checkpoint: str | None = setting(None, "A saved step, 'best' or 'last'. Default: the run's result.")
    base_model: str | None = setting(None, "Where the adapter's base model is now, if it has moved.", path=True)
    verify: bool = setting(True, "Load the export with its real consumer, and compare it with the trained model.")


@dataclass(frozen=True)
class Check:
    """What one consumer made of the export."""

    consumer: str
    verified: bool
    note: str = ""
    kept: float | None = None  # the share of the fine-tune's change in log-probabilities that the export shows too
    error: float | None = None  # root mean square distance from the trained model's log-probabilities, in nats
    tokens: int = 0

    def __str__(self) -> str:
        words = ["verified" if self.verified else "not verified"]
        if self.kept is not None:
            words.append(f"{self.kept:.0%} of the fine-tune kept")
        if self.error is not None:
            words.append(f"{self.error:.2g} nats from the trained model over {self.tokens} tokens")
        return f"{self.consumer}: {', '.join(words)}" + (f" ({self.note})" if self.note else "")


@dataclass(frozen=True)
class Export:
    folder: Path
    format: str
    precision: str
    base_model: str
    base_config: dict[str, Any]  # to lay over the config of an adapter's base model, such as RoPE scaling
    notices: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()

    def __str__(self) -> str:
        return f"Exported {self.format} ({self.precision}) to {self.folder}\n{self.verdict}"

    @property
    def is_for_mlx(self) -> bool:
        return for_mlx(self.format, self.precision)

    @property
    def verdict(self) -> str:
        return "\n".join([*(map(str, self.checks) if self.checks else ["not verified"]), *self.notices])

    @property
    def verified(self) -> bool:
        return any(check.verified for check in self.checks)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"folder": str(self.folder), "verified": self.verified}

    def save(self) -> None:
        content = {name: value for name, value in dataclasses.asdict(self).items() if name != "folder"}
        content["checksums"] = checksums_of([*self.folder.glob("*.safetensors"), *self.folder.glob("*.gguf")])
        write_versioned(self.folder / RECORD, content, FORMAT_VERSION)


def is_export(folder: Path) -> bool:
    """One that a newer release wrote is refused."""
    if found := (folder / RECORD).is_file():
        read_versioned(folder / RECORD, FORMAT_VERSION)
    return found


def check_weights(folder: Path) -> None:
    """Refuse an export whose weights are no longer those that were verified. Any other folder passes."""
    recorded = read_versioned(folder / RECORD, FORMAT_VERSION).get("checksums", {}) if is_export(folder) else {}
    if damaged := differing(folder, recorded):
        raise Damaged(folder / damaged[0], "is damaged or missing", "Export the run again.")


def for_mlx(format: str, precision: str) -> bool:
    """Whether mlx-lm alone loads it."""
    return format == "mlx" or precision.startswith("mlx")


def exports_folder() -> Path:
    return home() / "exports"
