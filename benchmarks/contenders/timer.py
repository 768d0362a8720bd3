"""The clock, inside the trainers that build on transformers'."""

from typing import Any

from transformers import TrainerCallback

from benchmarks.case import Clock


class Timer(TrainerCallback):
    def __init__(self, clock: Clock) -> None:
        self.clock = clock

    def on_train_begin(self, *arguments: Any, **more: Any) -> None:
        self.clock.start()

    def on_log(self, arguments: Any, state: Any, control: Any, logs: dict[str, float], **more: Any) -> None:
        if "loss" in logs and not self.clock.tick(float(logs["loss"])):
            control.should_training_stop = True
