"""All that the engine uses of PyTorch's and transformers' private names. Each has a fallback, or fails loudly."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def attention_implementation(config: Any, name: str) -> Iterator[None]:
    """Have a model's layers call the attention that is registered under this name, for a while.

    The public `set_attn_implementation` reads the model's source each time. If this attribute goes, the check at load
    finds that the layers don't call our attention, and says so.
    """
    before, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = before
