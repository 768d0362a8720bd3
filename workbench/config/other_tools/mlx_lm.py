"""The config of `mlx_lm.lora`."""

import math

from workbench.config.other_tools.conversion import Conversion

NAME = "mlx-lm"
MARKS = {"iters", "fine_tune_type", "lora_parameters", "lora_layers", "hf_dataset", "adapter_path", "train"}
HARMLESS = (
    *("train", "steps_per_report", "test_batches", "clear_cache_threshold", "grad_checkpoint", "config"),
    *("report_to", "project_name"),
)
_SCHEDULES = {"cosine_decay": "cosine", "linear_schedule": "linear"}


def convert(config: Conversion) -> None:
    config.copy(model="model", data="data", seed="seed", lr="learning_rate", max_length="max_seq_length")
    config.choose("method", "fine_tune_type", {"lora": "lora", "dora": "dora", "full": "full"})
    if not config.take_switch("mask_prompt"):
        config.leave("training on prompts (mask_prompt: false)", "only replies are trained here")
    config.optimizer("optimizer")
    config.copy(weight_decay="optimizer_config.adamw.weight_decay")
    _convert_steps(config)
    _convert_schedule(config)
    if config.settings.get("method") != "full":
        _convert_adapter(config)
    config.copy(data="hf_dataset.path", subset="hf_dataset.config.name")
    for field, feature in {"prompt": "prompt", "response": "completion", "text": "text", "messages": "chat"}.items():
        config.column(field, f"{feature}_feature")
        config.column(field, f"hf_dataset.{feature}_feature")


def _convert_steps(config: Conversion) -> None:
    """mlx-lm counts micro-batches, and we count optimizer steps."""
    micro_batch, accumulated = config.take_number("batch_size", 4), config.take_number("grad_accumulation_steps", 1)
    config.give("batch_size", micro_batch * accumulated, "batch_size")
    for setting, key in {"steps": "iters", "eval_every": "steps_per_eval", "save_every": "save_every"}.items():
        if iterations := config.take_number(key):
            config.give(setting, math.ceil(iterations / max(accumulated, 1)), key)
    if batches := config.take_number("val_batches"):
        config.give("val_examples", batches * micro_batch if batches > 0 else 2**31, "val_batches")


def _convert_schedule(config: Conversion) -> None:
    name = config.take("lr_schedule.name", "constant")
    config.give("schedule", _SCHEDULES.get(str(name), name), "lr_schedule.name")
    config.give("warmup_steps", config.take_number("lr_schedule.warmup"), "lr_schedule.warmup")
    if arguments := config.take_names("lr_schedule.arguments"):
        config.give("lr", arguments[0], "lr_schedule.arguments")
        config.leave("lr_schedule.arguments, after the peak rate,", "the rate falls towards zero over the whole run")


def _convert_adapter(config: Conversion) -> None:
    # Its learning rates suit its scale of 20, so that holds also where the file leaves it out.
    rank, scale = config.take_number("lora_parameters.rank", 8), config.take_number("lora_parameters.scale", 20)
    config.give("rank", rank, "lora_parameters.rank")
    config.give("alpha", rank * scale, "lora_parameters.scale")
    config.copy(dropout="lora_parameters.dropout")
    config.settings["targets"] = [key.rpartition(".")[2] for key in config.take_names("lora_parameters.keys")]
    for key in ("lora_layers", "num_layers"):
        if (layers := config.take_number(key)) > 0:  # -1 is all
            config.give("layers", layers, key)
