"""The config of `axolotl train`."""

from workbench.config.other_tools.conversion import Conversion

NAME = "Axolotl"
MARKS = {"base_model", "sequence_len", "micro_batch_size", "lora_r"}
HARMLESS = (
    *("model_type", "tokenizer_type", "dataset_prepared_path", "dataset_processes", "dataloader_*", "logging_steps"),
    *("wandb_*", "mlflow_*", "bf16", "fp16", "tf32", "*sample_packing", "pad_to_sequence_len", "*_attention"),
    *("attn_implementation", "gradient_checkpointing*", "lora_*_kernel", "liger_*", "eval_batch_size", "strict"),
    *("datasets.*.ds_type", "lora_target_linear"),
)
_RECOGNIZED_TYPES = ("chat_template", "chat_template.default", "sharegpt", "completion")


def convert(config: Conversion) -> None:
    config.copy(model="base_model", start_from="lora_model_dir", max_length="sequence_len", val_fraction="val_set_size")
    config.choose("objective", "rl", {"dpo": "dpo", "kto": "kto", "grpo": "grpo"})
    config.copy(beta="rl_beta", label_smoothing="dpo_label_smoothing", patience="early_stopping_patience")
    config.copy(beta="trl.beta", generations="trl.num_generations", max_new_tokens="trl.max_completion_length")
    config.settings["method"] = "full"  # where no adapter is named
    config.choose("method", "adapter", {"lora": "lora", "qlora": "lora"})
    if config.settings["method"] == "lora":
        config.copy(rank="lora_r", alpha="lora_alpha", dropout="lora_dropout")
        targets = config.take_names("lora_target_modules")
        config.settings["targets"] = [] if config.take_switch("lora_target_linear") else targets
        config.settings["method"] = "dora" if config.take_switch("peft_use_dora") else "lora"
        for bits in (8, 4):
            if config.take_switch(f"load_in_{bits}bit"):
                config.settings["bits"] = bits
    config.transformers_arguments("micro_batch_size", "num_epochs", "lr_scheduler", "optimizer")
    config.settings["data"] = [source for entry in config.take_list("datasets") for source in _sources(config, entry)]
    config.copy(val_data="test_datasets.0.path")
    if config.settings.get("val_data"):
        config.settings.pop("val_fraction", None)


def _sources(config: Conversion, entry: str) -> list[str]:
    if config.take(f"{entry}.type", "chat_template") not in _RECOGNIZED_TYPES:
        config.leave(f"{entry}.type", "rows are read by their columns, and written in the model's own chat template")
    if entry == "datasets.0" and not config.take_list("datasets")[1:]:  # else they would apply to the others too
        config.copy(subset=f"{entry}.name", split=f"{entry}.split")
        for field in ("messages", "chosen", "rejected"):
            config.column(field, f"{entry}.field_{field}")
    path = config.take(f"{entry}.path")
    if path in ("json", "csv", "parquet"):  # the name of a loader
        return config.take_names(f"{entry}.data_files")
    return [path] if path else []
