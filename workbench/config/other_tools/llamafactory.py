"""The config of `llamafactory-cli train`."""

from pathlib import Path

from workbench.config.other_tools.conversion import Conversion
from workbench.errors import InputError
from workbench.storage import read_json_object

NAME = "LlamaFactory"
MARKS = {"model_name_or_path", "finetuning_type", "stage", "cutoff_len"}
HARMLESS = (
    *("do_train", "do_eval", "overwrite_*", "preprocessing_*", "dataloader_*", "logging_*", "plot_loss", "report_to"),
    *("ddp_*", "bf16", "fp16", "pure_bf16", "flash_attn", "*packing", "*gradient_checkpointing", "use_unsloth*"),
    *("enable_liger_kernel", "per_device_eval_batch_size", "eval_strategy", "save_strategy", "run_name"),
)


def convert(config: Conversion) -> None:
    config.copy(model="model_name_or_path", start_from="adapter_name_or_path", max_length="cutoff_len")
    config.choose("objective", "stage", {"pt": "sft", "sft": "sft", "dpo": "dpo", "kto": "kto"})
    if (loss := config.take("pref_loss", "sigmoid")) != "sigmoid":
        raise InputError(config.path, f"pref_loss: {loss} is not offered here", "Use sigmoid, which is DPO.")
    config.copy(beta="pref_beta", sft_weight="pref_ftx", label_smoothing="dpo_label_smoothing")
    config.choose("method", "finetuning_type", {"lora": "lora", "full": "full"})
    if config.settings.get("method") != "full":
        config.settings["rank"] = 8  # its default
        config.copy(rank="lora_rank", alpha="lora_alpha", dropout="lora_dropout", bits="quantization_bit")
        config.settings["targets"] = [name for name in config.take_names("lora_target") if name != "all"]
        config.settings["method"] = "dora" if config.take_switch("use_dora") else "lora"
    config.transformers_arguments("per_device_train_batch_size", "num_train_epochs", "lr_scheduler_type", "optim")
    config.copy(val_fraction="val_size", rope_scaling="rope_scaling", patience="early_stopping_steps")
    if config.take_switch("mask_history"):
        config.settings["replies"] = "last"

    folder = Path(str(config.take("dataset_dir", "data")))
    config.settings["data"] = [_source(config, name, folder) for name in config.take_names("dataset")]
    if validation := config.take_names("eval_dataset"):
        config.settings["val_data"] = _source(config, validation[0], folder)
        for name in validation[1:]:
            config.leave(f"eval_dataset {name}", "a run validates on one dataset")


def _source(config: Conversion, name: str, folder: Path) -> str:
    """The file or Hub id that a dataset's name stands for in `dataset_info.json`."""
    index = folder / "dataset_info.json"
    entry = read_json_object(index).get(name) if config.local_files and index.is_file() else None
    if not isinstance(entry, dict) or not entry.keys() & {"file_name", "hf_hub_url"}:
        config.leave(f"definition of the dataset {name}", f"it is not in {index}, so it is taken as a name or a path")
        return name
    for key in sorted(entry.keys() - {"file_name", "hf_hub_url", "ms_hub_url", "om_hub_url", "formatting", "ranking"}):
        config.leave(f"{key} of the dataset {name}", "check with `workbench data show` that the rows read rightly")
    return str(entry.get("hf_hub_url") or folder / str(entry["file_name"]))
