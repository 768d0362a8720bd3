"""Gemma 2: sliding and full layers in turn, a norm before and after each half, and soft caps on scores and logits."""

import dataclasses

from workbench.models.families.family import Config
from workbench.models.families.gemma3 import Gemma3


class Gemma2(Gemma3):
    title = "Gemma 2"
    model_types = ("gemma2",)
    defaults = Gemma3.defaults | {
        "sliding_window_pattern": 2,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    text_class = "Gemma2ForCausalLM"
    gguf_architecture = None

    modules = dataclasses.replace(Gemma3.modules, query_key_norms=None)
    rotary_by_kind = False
    mlx_rounds_embedding_scale = False
    mlx_rotary_corrected = ("full", "sliding")

    @property
    def attention_softcap(self) -> float | None:
        return self.text["attn_logit_softcapping"]

    def mlx_keys(self) -> Config:
        return {}
