"""Unsloth with TRL's SFT trainer, as its notebooks use it. It may run on older libraries than the project's."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.case import ALPHA, LR, RANK, Case, Clock, stored
from workbench.data.examples import Example


def import_libraries(engine: str) -> None:
    os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", UNSLOTH_DISABLE_AUTO_UPDATES="1")
    __import__("unsloth")  # first, since it patches the others as they are imported


def run(case: Case, steps: list[list[Example]], settings: dict[str, Any], clock: Clock) -> int:
    """The settings are `micro_batch`, `padding_free`, `checkpointing` (False, True or "unsloth") and `bits`."""
    import torch
    from datasets import Dataset
    from peft import set_peft_model_state_dict
    from safetensors.torch import load_file
    from trl import SFTConfig, SFTTrainer
    from unsloth import FastLanguageModel

    from benchmarks.contenders.timer import Timer

    sequences = [sequence for step in steps for example in step for sequence in example.sequences]
    checkpointing, micro_batch = settings["checkpointing"], settings["micro_batch"]
    model, tokenizer = FastLanguageModel.from_pretrained(
        str(_with_tokenizer(stored(case.model))),
        max_seq_length=max(map(len, sequences)),
        dtype=torch.bfloat16,
        load_in_4bit=settings.get("bits") == 4,
        use_gradient_checkpointing=checkpointing,
    )
    model = FastLanguageModel.get_peft_model(model, r=RANK, lora_alpha=ALPHA, use_gradient_checkpointing=checkpointing)
    set_peft_model_state_dict(model, load_file(stored(f"{case.model}-adapter") / "adapter_model.safetensors"))
    config = SFTConfig(
        tempfile.mkdtemp(),
        max_steps=len(steps),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=case.batch_size // micro_batch,
        padding_free=settings["padding_free"],
        gradient_checkpointing=bool(checkpointing),
        bf16=True,
        optim="adamw_torch_fused",
        learning_rate=LR,
        lr_scheduler_type="constant",
        warmup_steps=0,
        weight_decay=0.0,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    config.train_sampling_strategy = "sequential"
    rows = [
        {"input_ids": sequence.tokens.tolist(), "labels": np.where(sequence.trained, sequence.tokens, -100).tolist()}
        for sequence in sequences
    ]
    dataset = Dataset.from_list(rows)
    trainer = SFTTrainer(
        model, args=config, train_dataset=dataset, processing_class=tokenizer, callbacks=[Timer(clock)]
    )
    clock.notes["padding_free"] = bool(trainer.args.padding_free)
    trainer.train()
    return torch.cuda.max_memory_allocated()


def _with_tokenizer(model: Path) -> Path:
    """Unsloth loads no model without one, though it is given token ids."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    folder = Path(tempfile.mkdtemp())
    for file in model.iterdir():
        (folder / file.name).symlink_to(file)
    words = ["<|pad|>", "<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({word: token for token, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=words[0], eos_token=words[2]).save_pretrained(folder)
    return folder
