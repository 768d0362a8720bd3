"""A model that writes or judges data, and what it is asked to write."""

from dataclasses import dataclass
from typing import Literal

from workbench.config.settings import Settings, setting
from workbench.config.source import SourceConfig
from workbench.errors import InputError

SUGGESTED_TEACHERS = ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "ibm-granite/granite-4.0-350m")


@dataclass(frozen=True, kw_only=True)
class TeacherSettings(Settings):
    """How a teacher is asked. They hold for a judge too, which is a teacher with another task."""

    title = "Teacher or judge"

    teacher_model: str | None = setting(
        None, "Which of the models at an address. Default: the first that it lists.", free_text=True
    )
    teacher_requests: int = setting(8, "Requests that are under way at once.", least=1, most=256)
    teacher_timeout: float = setting(120.0, "Seconds to wait for an address's reply.", above=0, most=86_400)
    teacher_retries: int = setting(6, "Further tries after a time-out, a rate limit or a server error.", least=0)
    teacher_max_tokens: int = setting(1024, "Longest reply of the teacher in tokens, with its reasoning.", least=1)
    teacher_schema: bool = setting(True, "Ask an address to hold its replies to a JSON schema.")


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(TeacherSettings, SourceConfig):
    """What `workbench data generate` writes."""

    title = "Generating"

    data: tuple[str, ...] = setting((), "Documents, a file of prompts, or a few examples.", path=True)
    teacher: str = setting("", "A model, a run, or an OpenAI-style address such as http://127.0.0.1:11434/v1.")
    task: Literal["auto", "questions", "answers", "examples"] = setting(
        "auto", "Write questions on documents, answers to prompts, or more examples. Auto: as suits the source."
    )
    limit: int | None = setting(
        None, "Most sentences to ask about, prompts to answer, or new examples. Default: all; 100 examples.", least=1
    )
    paraphrases: int = setting(4, "Other wordings of each question. One of them is held out.", least=0, most=20)
    held_out: int = setting(200, "Most questions that get a held-out wording.", least=0)
    prompts: str | None = setting(None, "A YAML file of prompts in place of the built-in ones.", path=True)
    engine: Literal["auto", "mlx", "torch"] = setting("auto", "Auto: MLX on Apple silicon, PyTorch elsewhere.")
    seed: int = setting(0, "Decides the teacher's sampling, and what is held out.", least=0, most=2**31)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data:
            raise InputError("--data", "no source was given", "Give documents, prompts or a few examples.")
        if not self.teacher:
            raise InputError("--teacher", "no teacher was given", "Give a model, or an OpenAI-style address.")
