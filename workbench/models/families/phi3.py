"""Phi-3 and Phi-4: Mistral with one matrix for queries, keys and values, and one for the MLP's gate and up."""

from typing import ClassVar

from workbench.models.families.family import Config, Modules
from workbench.models.families.mistral import Mistral


class Phi3(Mistral):
    title = "Phi-3 and Phi-4"
    model_types = ("phi3",)
    defaults: ClassVar[Config] = {}
    text_class = "Phi3ForCausalLM"
    gguf_architecture = "phi3"
    modules = Modules(qkv=("qkv_proj",), gate_up=("gate_up_proj",))
    mlx_refuses_rotary_scaling = True
