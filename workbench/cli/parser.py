"""An argument parser whose errors are one message that says what to type instead."""

import argparse
import difflib
from typing import Any, NoReturn

from workbench.errors import InputError

# Our flag → what mlx-lm, transformers, LlamaFactory and Axolotl call it.
_OTHER_SPELLINGS = {
    "--lr": "learning-rate",
    "--steps": "iters max-steps",
    "--epochs": "num-epochs num-train-epochs",
    "--rank": "lora-rank lora-r r",
    "--alpha": "lora-alpha",
    "--dropout": "lora-dropout",
    "--layers": "num-layers lora-layers",
    "--targets": "lora-target lora-target-modules target-modules",
    "--method": "fine-tune-type finetuning-type adapter",
    "--objective": "stage rl",
    "--bits": "quantization-bit load-in-4bit load-in-8bit q-bits",
    "--model": "model-name-or-path base-model model-name",
    "--data": "dataset dataset-name datasets train-file",
    "--out": "output-dir adapter-path output",
    "--max-length": "max-seq-length cutoff-len sequence-len",
    "--schedule": "lr-scheduler lr-scheduler-type",
    "--eval-every": "steps-per-eval eval-steps",
    "--save-every": "save-steps",
    "--val-fraction": "val-size val-set-size",
    "--start-from": "resume-adapter-file adapter-name-or-path",
    "--temperature": "temp",
    "--max-tokens": "max-new-tokens",
}
# The same, where ours works differently.
_OTHER_WAYS = {
    "--batch-size": (
        "gradient-accumulation-steps grad-accumulation-steps gradient-accumulation grad-accum "
        "per-device-train-batch-size micro-batch-size",
        "Gradient accumulation is automatic: give all the examples of a step as --batch-size, and they are cut into "
        "pieces that fit.",
    ),
    "--recompute": (
        "gradient-checkpointing grad-checkpoint",
        "Gradient checkpointing is switched on when memory needs it; --recompute all forces it.",
    ),
    "--replies": ("mask-prompt", "Prompts are never trained, so leave it out."),
    "--dtype": ("bf16 fp16", "The fastest safe dtype is chosen; --dtype bfloat16 forces that one."),
}


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        options["allow_abbrev"] = False  # a new flag would break a script that abbreviates
        super().__init__(formatter_class=options.pop("formatter_class", _HelpWithDefaults), **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(self.prog, message, self._see_help)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """A command refuses an unknown word itself. Left to argparse, the help of `workbench` would be named."""
        arguments, unknown = super().parse_known_args(args, namespace)
        for word in unknown:
            if word.startswith("-"):
                flag = word.partition("=")[0]
                raise InputError(self.prog, f"there is no flag {flag}", f"{self._hint(flag)} {self._see_help}".strip())
        if unknown:
            self.error(f"{unknown[0]!r} is not expected here")
        return arguments, []

    @property
    def _see_help(self) -> str:
        return f"See `{self.prog} --help`."

    def _hint(self, flag: str) -> str:
        known = [name for action in self._actions if action.help != argparse.SUPPRESS for name in action.option_strings]
        name = flag.lstrip("-").replace("_", "-").lower()
        for ours, (theirs, explanation) in _OTHER_WAYS.items():
            if ours in known and name in theirs.split():
                return explanation
        for ours, theirs in _OTHER_SPELLINGS.items():
            if ours in known and name in theirs.split():
                return f"Here it is called {ours}."
        nearest = difflib.get_close_matches(f"--{name}", known, n=1)
        return f"Did you mean {nearest[0]}?" if nearest else ""


class _HelpWithDefaults(argparse.HelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        text = action.help or ""
        if action.nargs == 0 or action.default in (None, "", [], argparse.SUPPRESS) or "Default" in text:
            return text
        return f"{text} Default: %(default)s."
