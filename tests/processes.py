"""Looking at other processes, any of which may end between two questions about it."""

from contextlib import suppress

import psutil


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def running(module):
    """The processes that have `module` in their command. Their `info` holds the parent's id and the environment."""
    # Given the attributes' names, psutil passes over a process that ends while it reads them.
    processes = psutil.process_iter(["cmdline", "environ", "ppid"], ad_value={})
    return [process for process in processes if module in process.info["cmdline"]]
