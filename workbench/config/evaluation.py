"""What is compared with what, and on which data."""

from dataclasses import dataclass

from workbench.config.chat import LoadSettings
from workbench.config.settings import setting
from workbench.config.source import SourceConfig


@dataclass(frozen=True, kw_only=True)
class EvalConfig(LoadSettings, SourceConfig):
    """The settings of `workbench eval`."""

    title = "Evaluation"

    data: str | None = setting(None, "Held-out data; its test part, if it has one. Default: the run's validation data.")
    against: str | None = setting(None, "A run, RUN@STEP, an adapter or a model. Default: the base model.")
    limit: int = setting(500, "Most replies to measure. Of more, a seeded sample is taken.", least=1)
    generate: bool = setting(True, "Let both models write their own replies, and check those.")
    max_tokens: int = setting(512, "Longest reply in tokens.", least=1)
    batch_size: int = setting(16, "Most replies that are written at once.", least=1)
    max_length: int | None = setting(None, "Longest sequence in tokens. Default: as in training.", least=8)
    skip_bad_rows: bool = setting(False, "Leave out rows that can't be used, instead of stopping at the first.")
    seed: int = setting(0, "Decides the sample.", least=0, most=2**31)
