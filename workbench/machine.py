"""What this machine offers, found without importing a framework."""

import functools
import importlib.metadata
import importlib.util
import os
import platform
import resource
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from workbench.errors import InputError

MIB, GIB = 2**20, 2**30
_CGROUP = Path("/sys/fs/cgroup")
EngineName = Literal["mlx", "torch"]
_LIBRARIES: dict[EngineName, str] = {"mlx": "mlx_lm", "torch": "torch"}


@dataclass(frozen=True)
class Machine:
    device: Literal["apple", "cuda", "cpu"]
    name: str
    memory: int  # bytes that the device may use
    engines: tuple[EngineName, ...]  # those installed
    bfloat16: bool  # whether the device has bf16 arithmetic

    def on_cpu(self, engine: str) -> bool:
        """MLX uses an NVIDIA card only where its CUDA build is installed."""
        return self.device == "cpu" or (self.device == "cuda" and engine == "mlx" and not _mlx_has_cuda())


@functools.cache
def this_machine() -> Machine:
    engines = tuple(name for name, library in _LIBRARIES.items() if importlib.util.find_spec(library))
    if platform.system() == "Darwin" and platform.machine() == "arm64":
        memory = psutil.virtual_memory().total
        # Metal grants two thirds of a small Mac's memory, and three quarters of a large one's.
        granted = memory * 2 // 3 if memory <= 36 * GIB else memory * 3 // 4
        return Machine("apple", _output("sysctl", "-n", "machdep.cpu.brand_string"), granted, engines, True)
    if card := _nvidia_card():
        name, mebibytes, capability = card
        return Machine("cuda", name, mebibytes * MIB, engines, capability >= 8)
    bfloat16 = bool(cpu_features() & {"amx_bf16", "avx512_bf16"})
    return Machine("cpu", f"CPU, {psutil.cpu_count(logical=False)} cores", host_memory(), engines, bfloat16)


def cpu_features() -> set[str]:
    """The words in which Linux describes the CPU: its maker, its instructions and more."""
    cpuinfo = Path("/proc/cpuinfo")
    return set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()


def host_memory() -> int:
    """Main memory, or a container's share of it."""
    limit = _CGROUP / "memory.max"
    text = limit.read_text().strip() if limit.exists() else ""
    total = psutil.virtual_memory().total
    return min(total, int(text)) if text.isdigit() else total


def memory_in_use() -> int:
    """Of what `Machine.memory` measures, by all programs."""
    if this_machine().device == "cuda" and (used := _ask_card("memory.used"))[:1].isdigit():
        return int(used.split()[0]) * MIB
    memory = psutil.virtual_memory()
    if host_memory() == memory.total:
        return memory.total - memory.available
    counts = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
    return int((_CGROUP / "memory.current").read_text()) - int(counts.get("inactive_file", 0))


def process_peak_memory() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # unlike getrusage, this leaves out the parent's memory before the fork
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS


def choose_engine(name: str) -> EngineName:
    machine = this_machine()
    preferred: tuple[EngineName, ...] = ("mlx", "torch") if machine.device == "apple" else ("torch", "mlx")
    wanted = [engine for engine in preferred if name in ("auto", engine)]
    for engine in wanted:
        if engine in machine.engines:
            return engine
    fix = f"Add that extra: in the project's folder, run `pip install -c constraints.txt '.[{wanted[0]}]'`."
    raise InputError("--engine", f"{wanted[0]} is not installed", fix)


def choose_dtype(name: str, engine: str) -> str:
    """bf16 where the device computes in it. MLX has no fast bf16 on any CPU."""
    machine = this_machine()
    if name != "auto":
        return name
    return "bfloat16" if machine.bfloat16 and not (engine == "mlx" and machine.on_cpu(engine)) else "float32"


def default_model() -> str:
    machine = this_machine()
    if machine.device == "cpu":
        return "HuggingFaceTB/SmolLM2-135M-Instruct"
    room = machine.memory / GIB * (1 if machine.bfloat16 else 0.5)
    return "Qwen/Qwen3-4B-Instruct-2507" if room >= 20 else "Qwen/Qwen3-1.7B" if room >= 9 else "Qwen/Qwen3-0.6B"


def _nvidia_card() -> tuple[str, int, float] | None:
    try:
        name, memory, capability = _ask_card("name,memory.total,compute_cap").split(", ")
        # Cards that share main memory report none of their own.
        mebibytes = int(memory.split()[0]) if memory[0].isdigit() else host_memory() // 2**20
        return name, mebibytes, float(capability)
    except ValueError:
        return None


def _ask_card(fields: str) -> str:
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if first in ("", "-1"):
        return ""
    return _output("nvidia-smi", f"--id={first}", f"--query-gpu={fields}", "--format=csv,noheader")


@functools.cache
def _mlx_has_cuda() -> bool:
    return any(
        package.name.lower().startswith(("mlx-cuda", "mlx_cuda")) for package in importlib.metadata.distributions()
    )


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""
