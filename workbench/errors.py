"""The failures that callers tell apart."""


class InputError(Exception):
    """Something the user can put right. Shown as one message, never as a traceback."""

    def __init__(self, where: object, what: str, fix: str) -> None:
        super().__init__(str(where), what, fix)
        self.where, self.what, self.fix = str(where), what, fix

    def __str__(self) -> str:
        return f"{self.where}: {self.what.rstrip('.')}. {self.fix}"


class Damaged(InputError):
    """A stored file that is no longer as it was written."""


class Failure(Exception):
    """A job that went wrong for a known reason other than its input. Also shown as one message."""


class OutOfMemory(Failure):
    """The device has no room for what was asked."""
