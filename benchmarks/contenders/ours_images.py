"""Fine-tune Workbench on examples with images. Decoding and encoding them is part of the timed steps."""

import importlib
from typing import Any

from benchmarks import vision_workload
from benchmarks.case import Case, Clock
from benchmarks.contenders import ours
from workbench.data.examples import Example


def import_libraries(engine: str) -> None:
    ours.import_libraries(engine)
    if engine == "torch":
        importlib.import_module("transformers.models.qwen3_vl.modeling_qwen3_vl")


def run(case: Case, steps: list[list[Example]], settings: dict[str, Any], clock: Clock) -> int:
    start = {"start_from": vision_workload.first_adapter(case.model)}
    return ours.run(case, vision_workload.with_images(case, steps), start | settings, clock)
