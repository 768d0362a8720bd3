"""What every kind of document is read into."""

from typing import NamedTuple


class Block(NamedTuple):
    """A heading, a paragraph, a list or a table."""

    text: str
    level: int = 0  # of a heading, where 1 is the highest; 0 for other text
    page: int | None = None  # counted from 1, where the format has pages
