"""How a model is loaded to be used, and how it writes its replies."""

from dataclasses import dataclass
from typing import Literal

from workbench.config.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class LoadSettings(Settings):
    """How a model is loaded for inference."""

    title = "Loading"

    engine: Literal["auto", "mlx", "torch"] = setting("auto", "Auto: MLX on Apple silicon, PyTorch elsewhere.")
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "The dtype of the arithmetic. Auto: the fastest safe one."
    )
    thinking: Literal["auto", "on", "off"] = setting(
        "auto", "Whether the model reasons before it answers. Auto: as in training, or as its template has it."
    )
    base_model: str | None = setting(None, "The model to put an adapter on, in place of the one that it names.")


@dataclass(frozen=True, kw_only=True)
class ServeSettings(Settings):
    """What the server does beside answering."""

    title = "Serving"

    context_length: int | None = setting(
        None, "Longest conversation in tokens. Default: the model's limit, or what memory holds.", least=16
    )
    constrain: bool = setting(True, "Hold every tool call to its tool's schema.")
    record: str | None = setting(None, "Keep the conversations as a dataset of this name.", free_text=True)


@dataclass(frozen=True, kw_only=True)
class ReplySettings(Settings):
    """How the tokens of a reply are sampled."""

    title = "Sampling"

    temperature: float = setting(0.0, "0 takes the likeliest token; more gives more variety.", least=0, most=100)
    top_p: float = setting(1.0, "Sample among the likeliest tokens that make up this share.", above=0, most=1)
    top_k: int = setting(0, "Sample among this many of the likeliest tokens; 0 is all.", least=0, most=2**31)
    min_p: float = setting(0.0, "Leave out tokens less likely than this share of the likeliest.", least=0, most=1)
    repetition_penalty: float = setting(
        1.0, "Above 1, tokens of the prompt and the reply so far become less likely.", above=0, most=10
    )
    presence_penalty: float = setting(0.0, "Lowers the logit of each token that the reply has.", least=-2, most=2)
    frequency_penalty: float = setting(0.0, "The same, for each time that the reply has it.", least=-2, most=2)
    max_tokens: int = setting(1024, "Longest reply in tokens.", least=1)
    stop: tuple[str, ...] = setting((), "Text before which a reply ends.", free_text=True)
    seed: int | None = setting(None, "Makes sampling repeatable. Default: new each time.", least=0, most=2**31)
