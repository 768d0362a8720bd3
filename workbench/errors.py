"""The failures that callers tell apart."""

import errno
import os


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


class DiskError(Failure, OSError):
    """A disk that is full or takes no writing. It is made like an `OSError`: from a number, its words and a path."""

    def __str__(self) -> str:
        if self.errno in _FULL:
            return f"{self.filename}: the disk is full. What was saved earlier is unharmed: free some space, and retry."
        return f"{self.filename}: can't be written ({self.strerror}). Make it writable, or use another folder."


_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def as_disk_error(error: Exception, where: object) -> DiskError | None:
    """Each library has its own exception for a full or read-only disk, but they all quote the system's words."""
    if isinstance(error, InputError | Failure):
        return None
    for number in (*_FULL, errno.EROFS):
        if os.strerror(number) in str(error):
            return DiskError(number, os.strerror(number), str(where))
    return None
