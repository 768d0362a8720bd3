"""The settings that both the data and the engine depend on."""

from dataclasses import dataclass
from typing import Literal

from workbench.config.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Settings):
    """The model, and how much of a row it is shown."""

    title = "Model"

    model: str = setting("", "A model's Hub id or folder.", path=True, cache_key=False, resume=True)
    max_length: int | None = setting(
        None, "Longest sequence in tokens. Default: the model's own limit, at most 8192.", least=8, cache_key=False
    )
    image_size: int | None = setting(
        None,
        "An image's longest side in pixels. Default: one tile (512) for SmolVLM, 1024 for Qwen.",
        least=16,
        cache_key=False,
    )
    rope_scaling: Literal["yarn", "linear", "ntk"] | None = setting(
        None, "Stretch the model's positions, to train past its own length limit.", cache_key=False
    )
    rope_factor: float | None = setting(
        None,
        "How far positions are stretched. Default: just enough for the longest sequence.",
        above=1,
        cache_key=False,
    )
    seed: int = setting(
        0, "Decides the validation split, the data order and the first weights.", least=0, most=2**31, cache_key=False
    )
