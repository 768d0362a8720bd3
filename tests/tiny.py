"""Tiny real models: real config classes, random weights, and a small tokenizer of their own."""

import functools
import importlib.util
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

VOCABULARY = 512
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
WORDS = """system user assistant You are Qwen, created by Alibaba Cloud. You are a helpful assistant. Tools function
functions call calls name arguments type object string properties parameters description required tool_response json
You may call one or more functions to assist with the user query. You are provided with function signatures within XML
tags: For each function call, return a json object with function name and arguments. What is the answer to a question?
The weather in that city is good and there was nothing which they would have said about it from their time of day."""

SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "initializer_range": 0.1,  # large enough that context matters
    "bos_token_id": None,
    "pad_token_id": 0,
    "eos_token_id": 2,
}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
LINEAR = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
LINEAR |= {"linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
FAMILIES = {
    "llama": ("llama", ROPE),
    "mistral": ("mistral", ROPE | {"sliding_window": 12}),
    "qwen2": ("qwen2", ROPE | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", ROPE | {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", ROPE | EXPERTS | {"head_dim": 16, "num_experts": 4, "norm_topk_prob": True}),
    "gemma2": (
        "gemma2",
        {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 12}
        | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    ),
    "gemma3": (
        "gemma3_text",
        {
            "head_dim": 16,
            "query_pre_attn_scalar": 24,
            "sliding_window": 12,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    "phi3": ("phi3", ROPE),
    "deepseek_v3": (
        "deepseek_v3",
        EXPERTS
        | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
        | {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
    ),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        EXPERTS
        | {"num_hidden_layers": 3, "mlp_layer_types": ["dense", "dense", "sparse"], "n_routed_experts": 4}
        | {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 24}
        | {"num_key_value_heads": 4},
    ),
    "qwen3_5": ("qwen3_5_text", LINEAR),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        LINEAR | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    ),
    "granite": ("granite", ROPE | MULTIPLIERS),
    "granite4": (
        "granitemoehybrid",
        ROPE
        | MULTIPLIERS
        | {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope", "tie_word_embeddings": True}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 128},
    ),
    "smollm3": ("smollm3", ROPE | {"no_rope_layer_interval": 2}),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 16,
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "factor": 512.0, "mscale": 1.0}
            | {"mscale_all_dim": 1.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3},
        },
    ),
    "lfm2": ("lfm2", ROPE | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 64}),
    "gemma4": (
        "gemma4_text",
        {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
        | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 12, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY, "final_logit_softcapping": 2.0},
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 16, "global_head_dim": 32}
        | {"sliding_window": 12, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    # Without a family's file: the first three take the general fast path.
    "gpt2": ("gpt2", {"n_positions": 1024, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}),
    "gpt_bigcode": ("gpt_bigcode", {"activation_function": "gelu", "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}),
    "starcoder2": ("starcoder2", {"hidden_act": "gelu"}),
    "mamba": ("mamba", {"state_size": 8}),
}
TUNED = list(FAMILIES)[:-4]


# Models that see. Their special tokens take the place of the first ordinary ones.
TILE_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
TILE_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
CELL_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
PLACEHOLDER = len(SPECIAL)
TOWER = {"hidden_size": 32, "intermediate_size": 64, "patch_size": 4, "initializer_range": 0.1}
TILED = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}  # a tile is 4 tokens
CELLED = TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 25}  # a token, 8 pixels
CELL_IDS = dict(zip(("image", "vision_start", "vision_end", "video"), range(PLACEHOLDER, 99), strict=False))
AXES = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [8, 4, 4], "mrope_interleaved": True}
SEEING = {
    "idefics3": ("idefics3", "smolvlm", ROPE | {"model_type": "llama"}, TILED),
    "qwen3_vl": (
        "qwen3_vl",
        "qwen3_vl",
        {"head_dim": 32, "num_hidden_layers": 3, "rope_parameters": AXES},
        CELLED | {"deepstack_visual_indexes": [0, 1]},
    ),
    "qwen3_5_vl": (
        "qwen3_5",
        "qwen3_5_nothink",
        FAMILIES["qwen3_5"][1] | {"rope_parameters": AXES | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5}},
        CELLED,
    ),
}


def image_bytes(seed=0, size=(16, 16)):
    """A PNG of noise. `size` is its width and height."""
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def stock_template(name):
    """A real model's chat template, from those that trl ships."""
    return (Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


@functools.cache
def _tokenizer(special=()):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    size = VOCABULARY - len(TAGS)
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[*SPECIAL, *special], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([WORDS], trainer)
    tokenizer.add_tokens([f"<unused{number}>" for number in range(size - tokenizer.get_vocab_size())] + TAGS)
    assert tokenizer.get_vocab_size() == VOCABULARY
    return tokenizer


def make_tokenizer(folder, template="qwen2_5", special=()):
    """`template` names a stock template, or is None for a base model."""
    folder.mkdir(parents=True, exist_ok=True)
    _tokenizer(tuple(special)).save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if template:
        (folder / "chat_template.jinja").write_text(stock_template(template))
    return folder


def make_model(folder, family="qwen2", template="qwen2_5", dtype="float32", **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    if family in SEEING:
        return _make_seeing_model(Path(folder), family, dtype, changes)
    model_type, own = FAMILIES[family]
    settings = json.loads(json.dumps(SMALL | own | changes))
    if family in ("gpt2", "gpt_bigcode"):
        del settings["max_position_embeddings"], settings["num_key_value_heads"], settings["intermediate_size"]
    torch.manual_seed(0)
    save_model(AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings)), folder, dtype)
    return make_tokenizer(Path(folder), template)


def _make_seeing_model(folder, family, dtype, changes):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    model_type, template, text, tower = SEEING[family]
    settings = {"text_config": SMALL | text | changes, "vision_config": tower}
    images = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5]}
    if family == "idefics3":
        settings |= {"image_token_id": PLACEHOLDER, "scale_factor": 2}
        processor = {"processor_class": "Idefics3Processor", "image_seq_len": 4}
        images |= {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 48}}
        images |= {"max_image_size": {"longest_edge": 16}}
    else:
        settings |= {f"{name}_token_id": token for name, token in CELL_IDS.items()} | {"tie_word_embeddings": True}
        processor = {"processor_class": "Qwen3VLProcessor"}
        images |= {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    save_model(AutoModelForImageTextToText.from_config(config), folder, dtype)
    (folder / "processor_config.json").write_text(json.dumps(processor))
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return make_tokenizer(folder, template, TILE_TOKENS if family == "idefics3" else CELL_TOKENS)


def save_model(model, folder, dtype):
    import torch

    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms of ones and biases of zeros would hide mistakes
                parameter += 0.1 * torch.randn_like(parameter)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
