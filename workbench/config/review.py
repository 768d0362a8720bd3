"""Which rows of a dataset are listed for review, and in which order."""

from dataclasses import dataclass
from typing import Literal

from workbench.config.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class RowFilter(Settings):
    """A row is listed if it meets all that is given."""

    title = "Rows to list"

    search: str = setting("", "Text that the row contains, in any case.", free_text=True)
    finding: str = setting("", "A finding, such as duplicate, secret, edited or dropped.", free_text=True)
    tool: str = setting("", "A tool that the row calls.", free_text=True)
    label: str = setting("", "The row's label.", free_text=True)
    shortest: int | None = setting(None, "Least characters in the row.", least=0, most=2**53)
    longest: int | None = setting(None, "Most characters in the row.", least=0, most=2**53)
    least_loss: float | None = setting(None, "Least loss, once the rows are scored by a model.", least=0)
    most_score: int | None = setting(None, "Highest score, once a judge has rated the rows.", least=1, most=5)
    sort: Literal["row", "length", "loss", "score"] = setting(
        "row", "The dataset's order, or first the longest, the highest loss or the lowest score."
    )
