"""The lines that load an export and ask it something, for its card."""

import json
from pprint import pformat
from typing import TYPE_CHECKING

from workbench.export.record import GGUF_FILE, Export
from workbench.public_names import public_name

if TYPE_CHECKING:
    from workbench.export.tuned import Tuned

HERE = 'tuned = "."'  # an upload puts the repository's name in its place

_GREETING = 'messages = [{"role": "user", "content": "Hello!"}]'
_ASK_IN_WORDS = f"""\
{_GREETING}
tokenizer = AutoTokenizer.from_pretrained(tuned)
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")"""
_ASK_WITH_IMAGE = """\
image = Image.open("image.png")
image.thumbnail((SIZE, SIZE))  # as in training
messages = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "What is it?"}]}]
processor = AutoProcessor.from_pretrained(tuned)
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)"""
_GGUF = f"""\
With Ollama, in the folder that holds these files:

```sh
ollama create tuned --file Modelfile && ollama run tuned{{options}} "Hello!"
```

With llama.cpp: `llama-server --jinja --model {GGUF_FILE}`."""


def usage(tuned: "Tuned", export: Export) -> str:
    if export.format == "gguf":
        from workbench.export.formats.gguf.modelfile import thinks_unasked

        unasked = thinks_unasked(tuned.renderer, tuned.family.gguf_architecture)
        return _GGUF.format(options=" --think=false" if unasked else "")
    imports, steps = (_with_mlx if export.is_for_mlx else _with_transformers)(tuned, export)
    names = [HERE]
    if export.format != "merged":
        names.append(f"base = {json.dumps(public_name(export.base_model))}")
    if export.base_config:
        names.append(f"as_trained = {pformat(export.base_config, width=100, sort_dicts=False)}")
    return "\n".join(["```python", *imports, "", *names, "", *steps, "```"])


def _with_transformers(tuned: "Tuned", export: Export) -> tuple[list[str], list[str]]:
    """The imports, and the steps."""
    processor = tuned.trained_on_images and tuned.renderer.processor
    nested = tuned.family.nested and not (export.format == "merged" and tuned.loses_tower)
    kind = "AutoModelForImageTextToText" if nested else "AutoModelForCausalLM"
    imports, classes = [], [kind, "AutoProcessor" if processor else "AutoTokenizer"]
    steps = [f"model = {kind}.from_pretrained({'tuned' if export.format == 'merged' else 'base'})"]
    if export.base_config:
        classes += ["AutoConfig", "PreTrainedConfig"]
        steps = [
            "config = AutoConfig.for_model(**PreTrainedConfig.get_config_dict(base)[0] | as_trained)",
            f"model = {kind}.from_pretrained(base, config=config)",
        ]
    if export.format == "peft":
        imports.append("from peft import PeftModel")
        steps.append("model = PeftModel.from_pretrained(model, tuned)")
    if processor:
        imports.append("from PIL import Image")
    options = f"max_new_tokens=100, do_sample=False, eos_token_id={tuned.renderer.stop_tokens}"
    steps += [
        _ASK_WITH_IMAGE.replace("SIZE", str(processor.size)) if processor else _ASK_IN_WORDS,
        f"output = model.generate(**inputs.to(model.device), {options})",
        f'print({"processor" if processor else "tokenizer"}.decode(output[0, inputs["input_ids"].shape[1] :]))',
    ]
    return [*imports, f"from transformers import {', '.join(sorted(classes))}"], steps


def _with_mlx(tuned: "Tuned", export: Export) -> tuple[list[str], list[str]]:
    imports = ["from mlx_lm import generate, load"]
    asking = [
        _GREETING,
        "prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)",
        "print(generate(model, tokenizer, prompt, max_tokens=100))",
    ]
    if export.format == "merged":
        return imports, ["model, tokenizer = load(tuned)", *asking]
    imports = ["from pathlib import Path", "", "from huggingface_hub import snapshot_download", *imports]
    stops = tuned.renderer.stop_tokens
    loading = [
        "folder = tuned if Path(tuned).is_dir() else snapshot_download(tuned)",
        f"model, _ = load(base, adapter_path=folder{', model_config=as_trained' if export.base_config else ''})",
        f"tokenizer = load_tokenizer(folder, eos_token_ids={stops})  # with the chat template of training",
    ]
    return [*imports, "from mlx_lm.utils import load_tokenizer"], [*loading, *asking]
