"""Where a contender's timed steps go, by PyTorch's profiler: by kernel on an NVIDIA card, and else by operator."""

from typing import NamedTuple

_SHOWN = 30


class Cost(NamedTuple):
    name: str
    calls: int
    seconds: float


class Profile:
    """Records from when it is made. That slows the steps, so their times are not the benchmark's."""

    def __init__(self) -> None:
        import torch
        from torch.profiler import ProfilerActivity, profile

        self._on_gpu = torch.cuda.is_available()
        self._profiler = profile(activities=[ProfilerActivity.CUDA if self._on_gpu else ProfilerActivity.CPU])
        self._profiler.start()

    def finish(self) -> list[Cost]:
        """The costliest first."""
        self._profiler.stop()
        costs = []
        for event in self._profiler.key_averages():
            microseconds = event.self_device_time_total if self._on_gpu else event.self_cpu_time_total
            costs.append(Cost(event.key, event.count, microseconds / 1e6))
        return sorted(costs, key=lambda cost: cost.seconds, reverse=True)


def table(costs: list[Cost], step_seconds: float) -> str:
    """Each as a share of the timed steps. What the total leaves of them is spent in Python, or waiting for launches."""
    total = Cost("all recorded", sum(cost.calls for cost in costs), sum(cost.seconds for cost in costs))
    return "\n".join(
        f"{seconds / step_seconds:6.1%} {seconds:8.3f} s {calls:8,} calls  {name[:100]}"
        for name, calls, seconds in [total, *costs[:_SHOWN]]
    )
