"""The queue's processes: without an argument the dispatcher, and with a ticket's path that ticket's job."""

import logging
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from workbench.errors import Failure, InputError
from workbench.runs import queue
from workbench.runs.queue import Ticket
from workbench.runs.queue.device_lock import holding_device
from workbench.runs.store.folder import Run
from workbench.subprocesses import child_environment, describe_exit

log = logging.getLogger("workbench.runs.queue.dispatcher")


def dispatch() -> None:
    """Give each ticket's job a process in turn, until none is left."""
    # Look again after letting go of the lock: whoever added a ticket just then counted on this process.
    with suppress(Timeout):
        while queue.tickets():
            with FileLock(queue.dispatcher_lock(), timeout=1):
                while waiting := queue.tickets():
                    if ticket := next(filter(_is_due, waiting), None):
                        _supervise(ticket)
                    else:
                        time.sleep(0.5)


def run_job(ticket: Ticket) -> None:
    """Wait for the device, and then do the job in this process, unless it was cancelled meanwhile."""
    from workbench.runs.studies.sweep import Sweep
    from workbench.runs.train import train_holding_device

    with holding_device(), suppress(KeyboardInterrupt):
        try:
            if ticket.job.parent == Sweep.root():
                if ticket.take():
                    Sweep(ticket.job).search()
            elif ticket.path.exists():
                # The lock comes first, so that the run is never both off the queue and free for another to resume.
                with (run := Run.find(ticket.job)).lock():
                    if ticket.take():
                        train_holding_device(run)
        except (InputError, Failure) as error:  # a run that began has it in its status too
            if ticket.take():
                _end(ticket, "failed", str(error))
            log.error("Error: %s", error)


def _is_due(ticket: Ticket) -> bool:
    """A run whose predecessor ended unfinished leaves the queue, rather than start from half a result."""
    if not ticket.after:
        return True
    earlier = Run(ticket.after)
    state = earlier.status().state if ticket.after.is_dir() else "deleted"
    if state not in (*queue.ACTIVE, "finished") and ticket.take():
        _end(ticket, "stopped", f"It waited for {earlier.name}, which is {state}. Resume that run, then this one.")
    return state == "finished"


def _supervise(ticket: Ticket) -> None:
    try:
        code = _run_in_subprocess(ticket)
        state, message = "killed" if code < 0 else "failed", f"Its process {describe_exit(code)} See the log."
    except OSError as error:  # such as a folder that was removed
        code, state, message = 1, "failed", f"Its process could not be started ({error})."
    if code:
        ticket.take()
        _end(ticket, state, message)


def _run_in_subprocess(ticket: Ticket) -> int:
    """`run_job` in a new process, whose exit status is returned."""
    command = [sys.executable, "-u", "-m", "workbench.runs.queue.dispatcher", str(ticket.path)]
    environment, directory = child_environment(), None
    if ticket.rights:
        environment, directory = ticket.rights.applied_to(environment), Path(ticket.rights.directory)
        if not directory.is_dir():
            directory = ticket.job
    with Run(ticket.job).log_path.open("ab") as output:
        job = subprocess.run(command, stdout=output, stderr=output, env=environment, cwd=directory, check=False)
    return job.returncode


def _end(ticket: Ticket, state: str, message: str) -> None:
    """Say why a run never began. One that did has its own status, and one that was submitted again a new ticket."""
    run = Run(ticket.job)
    try:
        if run.status().state == "queued" and not queue.position(run):
            run.update_status(state=state, message=message)
    except (OSError, InputError) as error:  # such as a full disk, which must not end the queue
        log.warning("%s: %s", run.name, error)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("workbench").setLevel(logging.INFO)
    if len(sys.argv) == 1:
        dispatch()
    for ticket in queue.tickets():
        if sys.argv[1:] == [str(ticket.path)]:  # unless it was cancelled meanwhile
            run_job(ticket)
