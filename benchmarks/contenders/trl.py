"""TRL's trainers with PEFT, and transformers' `generate`. A setting is any argument of the trainer's config."""

import tempfile
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from peft import PeftModel
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, KTOConfig, SFTConfig, SFTTrainer

from benchmarks import shapes
from benchmarks.case import GENERATIONS, LR, Case, Clock
from benchmarks.contenders.timer import Timer
from benchmarks.workloads import prompt_of
from workbench.data.examples import Example

DEVICE = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def import_libraries(engine: str) -> None:
    import transformers.models.qwen2.modeling_qwen2  # noqa: F401


def run(case: Case, steps: list[list[Example]], settings: dict[str, Any], clock: Clock) -> int | None:
    settings, examples = dict(settings), [example for step in steps for example in step]
    model = load(case, settings.pop("dtype"), settings.pop("bits", None))
    torch.backends.cuda.enable_cudnn_sdp(settings.pop("cudnn_attention", True))
    if case.task == "generate":
        _generate(model, examples, case.new_tokens, clock)
    else:
        _train(case, model, examples, settings, clock)
    if DEVICE == "mps":
        return torch.mps.driver_allocated_memory()
    return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else None


def load(case: Case, dtype: str, bits: int | None) -> Any:
    options = {"dtype": getattr(torch, dtype), "device_map": DEVICE, "use_kernels": False}
    if bits:
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": options["dtype"]}
        options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, **nf4)
    base = AutoModelForCausalLM.from_pretrained(shapes.model(case.model), **options)
    return PeftModel.from_pretrained(base, shapes.first_adapter(case.model), is_trainable=case.task != "generate")


def _generate(model: Any, examples: list[Example], length: int, clock: Clock) -> None:
    clock.start()
    for example in examples:
        prompt = torch.tensor([prompt_of(example)], device=DEVICE)
        model.generate(prompt, max_new_tokens=length, min_new_tokens=length, do_sample=False).cpu()
        clock.tick()


def trainer_config(case: Case, model: Any, settings: dict[str, Any]) -> Any:
    sequences = case.batch_size * (GENERATIONS if case.task == "grpo" else 1)
    micro_batch = min(settings.pop("micro_batch", sequences), sequences)
    arguments = {
        "output_dir": tempfile.mkdtemp(),
        "max_steps": case.warm_up + case.timed,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": sequences // micro_batch,
        "train_sampling_strategy": "sequential",
        "bf16": model.dtype == torch.bfloat16,
        "use_cpu": DEVICE == "cpu",
    }
    arguments |= {"learning_rate": LR, "lr_scheduler_type": "constant", "logging_steps": 1, "save_strategy": "no"}
    arguments |= {"report_to": [], "disable_tqdm": True, **settings}
    if case.task != "grpo":
        return {"sft": SFTConfig, "dpo": DPOConfig, "kto": KTOConfig}[case.task](max_length=None, **arguments)
    lengths = {"max_completion_length": case.new_tokens, "generation_kwargs": {"min_new_tokens": case.new_tokens}}
    return GRPOConfig(num_generations=GENERATIONS, shuffle_dataset=False, **lengths, **arguments)


def _train(case: Case, model: Any, examples: list[Example], settings: dict[str, Any], clock: Clock) -> None:
    config = trainer_config(case, model, settings)
    shared = {"processing_class": numbers_tokenizer(model.config.vocab_size), "callbacks": [Timer(clock)]}
    if case.task == "sft":
        rows = [
            {
                "input_ids": sequence.tokens.tolist(),
                "labels": np.where(sequence.trained, sequence.tokens, -100).tolist(),
            }
            for (sequence,) in (example.sequences for example in examples)
        ]
        trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), **shared)
    elif case.task == "dpo":
        dataset = Dataset.from_list([_pair(example) for example in examples])
        trainer = DPOTrainer(model, args=config, train_dataset=dataset, **shared)
    else:
        dataset = Dataset.from_list([{"prompt": _words(prompt_of(example))} for example in examples])
        trainer = GRPOTrainer(model, shortness, config, dataset, **shared)
    trainer.train()


def numbers_tokenizer(size: int) -> Any:
    """Reads token ids written out, so that TRL trains on the very tokens that we do."""
    tokenizer = Tokenizer(models.WordLevel({_words([token]).strip(): token for token in range(size)}, "<0>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<0>", eos_token="<2>")


def _words(tokens: list[int]) -> str:
    return "".join(f" <{token}>" for token in tokens)


def _pair(example: Example) -> dict[str, str]:
    chosen, rejected = (_words(sequence.tokens[sequence.trained].tolist()) for sequence in example.sequences)
    return {"prompt": _words(prompt_of(example)), "chosen": chosen, "rejected": rejected}


def shortness(completions: list[Any], **columns: Any) -> list[float]:
    return [-float(len(str(completion))) for completion in completions]
