"""transformers, and PEFT for an adapter."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoImageProcessor, AutoModelForCausalLM, AutoModelForImageTextToText

from workbench.data.examples import TokenSequence
from workbench.data.images.pixels import open_image
from workbench.models import model_config
from workbench.models.families import family_of
from workbench.models.stored import with_mxfp4_unpacked, with_true_index


@torch.no_grad()
def score(
    folder: Path, base: Path | None, base_config: dict[str, Any], dtype: str, rows: Sequence[TokenSequence]
) -> np.ndarray:
    """The log-probabilities of the rows' trained tokens, by the whole model in `folder` or its adapter on `base`."""
    described = with_mxfp4_unpacked(model_config(str(base or folder)) | base_config)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    kind = AutoModelForImageTextToText if family_of(described).nested else AutoModelForCausalLM
    with with_true_index(base or folder) as readable:
        model, loading = kind.from_pretrained(
            readable,
            config=AutoConfig.for_model(**described),
            dtype=dtype,
            device_map=device,
            output_loading_info=True,
            trust_remote_code=False,
            use_safetensors=True,
            use_kernels=False,
            attn_implementation="eager"
            if family_of(described).attention_softcap
            else None,  # the default leaves it out
        )
    if loading["missing_keys"]:  # transformers would go on with random weights
        raise ValueError(f"it finds no weight {min(loading['missing_keys'])}")
    if base:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, folder)
    scores = []
    for row in rows:
        tokens = torch.tensor(row.tokens, dtype=torch.long, device=device)
        targets = torch.tensor(np.flatnonzero(row.trained), device=device)
        images = {name: tensor.to(device) for name, tensor in _image_inputs(folder, row).items()}
        logits = model(input_ids=tokens[None], use_cache=False, **images).logits[0, targets - 1].float()
        scores.append(logits.log_softmax(-1).gather(1, tokens[targets, None])[:, 0].cpu().numpy())
    del model
    if device != "cpu":
        torch.accelerator.empty_cache()
    return np.concatenate(scores)


def _image_inputs(folder: Path, row: TokenSequence) -> dict[str, torch.Tensor]:
    """By the export's own processor. It is told each image's size, as it would scale a small one up."""
    if not row.images:
        return {}
    processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    if not row.images[0].columns:
        tiled = [
            processor(open_image(image.source), size={"longest_edge": image.side}, return_tensors="pt")
            for image in row.images
        ]
        return {"pixel_values": torch.cat([inputs["pixel_values"] for inputs in tiled], dim=1)}
    opened = [
        open_image(image.source).resize((image.width, image.height), Image.Resampling.BICUBIC) for image in row.images
    ]
    is_image = torch.tensor(row.identities != row.tokens, dtype=torch.long)
    return {**processor(opened, return_tensors="pt"), "mm_token_type_ids": is_image[None]}
