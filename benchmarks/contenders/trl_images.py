"""TRL's trainers on examples with images, through transformers' processors, at the same size and tokens as ours."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, Image
from peft import PeftModel
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForImageTextToText, Idefics3Processor, PreTrainedTokenizerFast, ProcessorMixin
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor
from trl import GRPOTrainer, SFTTrainer

from benchmarks import vision_workload
from benchmarks.case import Case, Clock
from benchmarks.contenders.timer import Timer
from benchmarks.contenders.trl import DEVICE, shortness, trainer_config
from workbench.data.examples import Example
from workbench.data.images.processor import Processor


def import_libraries(engine: str) -> None:
    import transformers.models.qwen3_vl.modeling_qwen3_vl  # noqa: F401


def run(case: Case, steps: list[list[Example]], settings: dict[str, Any], clock: Clock) -> int | None:
    settings = dict(settings)
    options = {"dtype": getattr(torch, settings.pop("dtype")), "device_map": DEVICE, "use_kernels": False}
    base = AutoModelForImageTextToText.from_pretrained(case.model, **options)
    model = PeftModel.from_pretrained(base, vision_workload.first_adapter(case.model), is_trainable=True)
    rows = [_row(example) for step in vision_workload.with_images(case, steps) for example in step]
    shared = {"train_dataset": Dataset.from_list(rows).cast_column("image", Image()), "callbacks": [Timer(clock)]}
    shared |= {"args": trainer_config(case, model, settings), "processing_class": _processor(case, base.config)}
    trainer = SFTTrainer(model, **shared) if case.task == "sft" else GRPOTrainer(model, shortness, **shared)
    trainer.train()
    return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else None


def _row(example: Example) -> dict[str, Any]:
    (sequence,) = example.sequences
    words = [f" <{token}>" for token in sequence.tokens if token < 49152]  # the others stand for the image
    return {
        "prompt": [{"role": "user", "content": "".join(words[: -vision_workload.ANSWER])}],
        "completion": [{"role": "assistant", "content": "".join(words[-vision_workload.ANSWER :])}],
        "image": {"bytes": sequence.images[0].source, "path": None},
    }


def _processor(case: Case, config: Any) -> Any:
    """It reads token ids written out, and its template adds nothing to them."""
    ours, special = Processor.load(case.model), vision_workload.SPECIAL[config.model_type]
    assert ours
    ours.save(folder := Path(tempfile.mkdtemp()))
    names = {token: f"<{token}>" for token in range(config.text_config.vocab_size)}
    names |= {token: name for name, token in special.items()}
    words = Tokenizer(models.WordLevel({name: token for token, name in names.items()}, "<0>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(list(special))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<0>", eos_token="<2>", padding_side="left")
    image = vision_workload.opening(config.model_type, ours.marker)
    template = "{% for message in messages %}{% for part in message.content %}"
    template += "{{ part.text if part.type == 'text' else '" + image + "' }}{% endfor %}{% endfor %}"
    images = AutoImageProcessor.from_pretrained(folder)
    if config.model_type == "idefics3":
        return Idefics3Processor(images, tokenizer, image_seq_len=ours.most_tokens, chat_template=template)
    return _WithoutVideo(images, tokenizer, chat_template=template)


class _WithoutVideo(Qwen3VLProcessor):
    """Qwen's own insists on a video processor, which needs torchvision."""

    def __init__(self, image_processor: Any, tokenizer: Any, chat_template: str) -> None:
        for name in ("image_pad", "video_pad", "vision_start", "vision_end"):
            setattr(self, f"{name.removesuffix('_pad')}_token", f"<|{name}|>")
        self.image_token_id = tokenizer.convert_tokens_to_ids(self.image_token)
        ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)
