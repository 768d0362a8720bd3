"""Amounts as people read them."""


def size(amount: float) -> str:
    """Bytes, such as "1.4 GiB"."""
    if amount >= 2**30:
        return f"{amount / 2**30:.1f} GiB"
    if amount >= 2**20:
        return f"{amount / 2**20:.0f} MiB"
    return f"{amount / 2**10:.0f} KiB" if amount >= 2**10 else f"{amount:.0f} B"


def counted(count: int, noun: str) -> str:
    """Such as "1 row" or "1,200 rows". The noun may be given in the plural, which "replies" has to be."""
    plural = noun if noun.endswith("s") else f"{noun}s"
    singular = noun.removesuffix("ies") + "y" if noun.endswith("ies") else noun.removesuffix("s")
    return f"{count:,} {singular if count == 1 else plural}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
