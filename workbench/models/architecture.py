"""A model's shape, from its config and its safetensors headers. Needs neither its weights nor a framework."""

from dataclasses import dataclass
from typing import Any

from workbench.errors import InputError
from workbench.models import model_config
from workbench.models.families import family_of
from workbench.models.families.family import Family, LayerKind, Shapes, TrainingPath
from workbench.models.stored import StoredTensors, is_language, quantized_bits, stored_tensors
from workbench.models.vision import VisionShape

__all__ = ["Architecture", "LayerKind", "LayerShape", "Shapes"]


@dataclass(frozen=True)
class LayerShape:
    kind: LayerKind
    attention: Shapes
    mlp: Shapes
    experts: int  # parameters in stacked experts
    attention_width: int  # numbers for each token in queries, keys, values and attention's output
    mlp_width: int  # hidden units that one token passes through
    window: int | None  # how many tokens one token sees, itself included; None for all
    key_heads: int
    head_size: int
    state_size: int  # numbers that a recurrent layer carries from token to token

    @property
    def recurrent(self) -> bool:
        return self.kind in ("linear", "conv")

    @property
    def key_value_width(self) -> int:
        """Numbers for each token in keys and values."""
        return 2 * self.key_heads * self.head_size


@dataclass(frozen=True)
class Architecture:
    family: Family
    hidden: int
    vocabulary: int
    layers: tuple[LayerShape, ...]
    bits: int | None  # of a checkpoint that is already quantized
    vision: VisionShape | None  # of a tower that can be given images here

    @classmethod
    def of(cls, model: str) -> "Architecture":
        """Of a model in a folder or on the Hub. No weights are downloaded."""
        config, tensors = model_config(model), stored_tensors(model)
        try:
            return cls.from_config(config, tensors)
        except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            what = f"its config.json is not one of its type ({type(error).__name__}: {error})"
            raise InputError(model, what, "Download it again, or choose another model.") from None

    @classmethod
    def from_config(cls, config: dict[str, Any], tensors: StoredTensors | None = None) -> "Architecture":
        """Without `tensors`, a model that has no family's file is taken to be built like Llama."""
        family = family_of(config, tensors)
        layers = tuple(_layer_shape(family, index) for index in range(family.layer_count))
        vision = VisionShape.from_config(config, family.hidden)
        return cls(family, family.hidden, family.number("vocab_size"), layers, quantized_bits(config), vision)

    @property
    def path(self) -> TrainingPath:
        return self.family.path

    @property
    def has_fast_path(self) -> bool:
        return self.path != "plain"

    @property
    def tied(self) -> bool:
        return self.family.tied

    @property
    def window(self) -> int | None:
        return self.family.window

    @property
    def prefix(self) -> str:
        return self.family.prefix

    @property
    def stream_width(self) -> int:
        return self.family.stream_width

    def stored_bytes(self, float_size: int) -> int:
        """Of a quantized checkpoint's language model once it is loaded, or 0 if its headers are not known."""
        return sum(
            tensor.bytes if tensor.is_packed else tensor.size * float_size
            for name, tensor in self.family.tensors.items()
            if is_language(name) and not (self.tied and "lm_head." in name)
        )

    @property
    def idle_parameters(self) -> int:
        """In towers that transformers loads with the language model, although nothing here can use them."""
        if self.vision or not self.family.nested:
            return 0
        return sum(tensor.size for name, tensor in self.family.tensors.items() if not is_language(name))

    @property
    def torch_quantizes_experts(self) -> bool:
        """Other families lay their experts out in other ways, and a quantized checkpoint is used as it is."""
        return self.path == "tuned" and not self.bits


def _layer_shape(family: Family, index: int) -> LayerShape:
    kind, mixing, feed_forward = family.kind(index), family.mixing(index), family.feed_forward(index)
    return LayerShape(
        kind=kind,
        attention=mixing.shapes,
        mlp=feed_forward.shapes,
        experts=feed_forward.experts,
        attention_width=mixing.width,
        mlp_width=feed_forward.width,
        window=family.window if kind == "sliding" else None,
        key_heads=mixing.key_heads,
        head_size=mixing.head_size,
        state_size=mixing.state_size,
    )
