"""What is compared with what, and on which data."""

from dataclasses import dataclass

from workbench.config.chat import LoadSettings, ReplySettings
from workbench.config.settings import setting
from workbench.config.source import SourceConfig
from workbench.config.teacher import TeacherSettings
from workbench.errors import InputError


@dataclass(frozen=True, kw_only=True)
class EvalConfig(TeacherSettings, LoadSettings, SourceConfig):
    """The settings of `workbench eval`."""

    title = "Evaluation"

    data: str | None = setting(None, "Held-out data; its test part, if it has one. Default: the run's validation data.")
    against: str | None = setting(None, "A run, RUN@STEP, an adapter or a model. Default: the base model.")
    limit: int = setting(500, "Most replies to measure, and most questions of each benchmark task.", least=1)
    generate: bool = setting(True, "Let both models write their own replies, and check those.")
    max_tokens: int = setting(512, "Longest reply in tokens.", least=1)
    batch_size: int = setting(16, "Most replies that are written at once.", least=1)
    max_length: int | None = setting(None, "Longest sequence in tokens. Default: as in training.", least=8)
    skip_bad_rows: bool = setting(False, "Leave out rows that can't be used, instead of stopping at the first.")
    seed: int = setting(0, "Decides the sample.", least=0, most=2**31)
    judge: str | None = setting(None, "A model or an OpenAI-style address that compares the two replies to each case.")
    benchmark: tuple[str, ...] = setting((), "A task of lm-evaluation-harness, such as arc_easy, or its YAML file.")
    benchmark_shots: int | None = setting(None, "Examples before each of its questions. Default: the task's.", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.judge and not self.generate:
            raise InputError("--judge", "has no replies to compare under --no-generate", "Drop one of the two.")


@dataclass(frozen=True, kw_only=True)
class PredictConfig(LoadSettings, ReplySettings, SourceConfig):
    """The settings of `workbench predict`."""

    title = "Predicting"

    data: str = setting("", "The file, folder or dataset whose rows are answered.")
    system: str | None = setting(
        None, "A system prompt for rows without one. Default: that of the run's training data.", free_text=True
    )
    batch_size: int = setting(16, "Most replies that are written at once.", least=1)
    skip_bad_rows: bool = setting(False, "Give a row that can't be read an empty prediction, instead of stopping.")
