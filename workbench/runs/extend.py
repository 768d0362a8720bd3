"""Giving a finished run more steps, in the background."""

from typing import Any

from workbench.errors import InputError
from workbench.runs import queue
from workbench.runs.create import changed_for_resume
from workbench.runs.store.folder import Run


def extend(run: Run, more_steps: int) -> None:
    """Queue the run to go on from its last checkpoint, as `workbench resume RUN --steps N` would."""
    if more_steps < 1:
        raise InputError("More steps", f"{more_steps} is too few", "Give 1 or more.")
    queue.require_idle(run)
    status = run.status()
    changes: dict[str, Any] = {"steps": status.step + more_steps}
    if status.step < (status.steps or 0):  # it ran out of patience, which would stop it again at once
        changes["patience"] = None
    with changed_for_resume(run, changes):
        queue.submit(run)
