"""The training configs of other tools. A tool's module has four names.

- `NAME`, for messages;
- `MARKS`, the keys by which its configs are recognized;
- `HARMLESS`, patterns for the keys that change neither what is learnt nor what is kept;
- `convert`, which moves what it understands into a `Conversion`.
"""

from typing import Any

from workbench.config.other_tools import axolotl, llamafactory, mlx_lm

TOOLS: tuple[Any, ...] = (axolotl, llamafactory, mlx_lm)
