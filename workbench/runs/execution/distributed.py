"""Training on several ranks of this machine, started by the engine's own launcher and watched from here.

The launchers neither save on Ctrl-C nor tell why a rank ended, and one of them waits for ever for a rank that
waits for a dead one. So each rank holds a lock in a folder of notes while it lives, and leaves its outcome there.
"""

import logging
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock

from workbench.errors import Failure, InputError
from workbench.machine import choose_engine
from workbench.runs.execution.console import writes_to
from workbench.runs.execution.ranks import launcher_rank
from workbench.runs.queue.device_lock import is_held
from workbench.runs.store.folder import Run, cause_of
from workbench.subprocesses import child_environment

_GRACE = 5.0  # seconds for the others to follow a rank that has ended
_DONE, _BROKEN = "done", "broken"


def train_on_ranks(run: Run) -> None:
    """Like `train_in_process`, in `config.workers` new processes. The caller holds the run's lock."""
    workers = run.config.workers
    with tempfile.TemporaryDirectory() as scratch, _interrupts() as interrupts:
        notes = Path(scratch)
        with FileLock(notes / "watcher.lock"), _launcher(run, notes) as launcher, run.log_path.open("a+b") as log:
            deadline, calm = None, False
            while launcher.poll() is None and interrupts.count(signal.SIGINT) < 2:
                time.sleep(0.1)
                _relay(run, log.read())
                if interrupts:
                    run.request_stop()
                if not calm and len(list(notes.glob("*.started"))) == workers:
                    calm = _calm_launcher(launcher)
                if deadline is None and _is_over(notes, workers):
                    deadline = time.monotonic() + _GRACE
                elif deadline and time.monotonic() > deadline:
                    break
            _relay(run, log.read())
        run.clear_stop()
        outcomes = [_outcome(notes, rank) for rank in range(workers)]
        started = any(notes.glob("*.started"))
        last_words = "".join((notes / "launcher.log").read_text(errors="replace").strip().splitlines()[-1:])
    if interrupts and run.status().state != "finished":
        raise KeyboardInterrupt
    if outcomes[0] == _DONE:
        return
    if known := next((outcome for outcome in outcomes if isinstance(outcome, InputError | Failure)), None):
        if known is not outcomes[0]:
            run.update_status(state="failed", message=str(known), cause=cause_of(known))
        raise known
    message = "A worker died, so the others were ended. Its checkpoints are unharmed: resume to go on."
    message = message if started else f"The workers could not be started. {last_words}"
    run.update_status(state="killed" if started else "failed", message=message, seconds_left=None)
    raise Failure(f"{run.name}: {message}")


@contextmanager
def _launcher(run: Run, notes: Path) -> Iterator[subprocess.Popen[bytes]]:
    workers, engine = run.config.workers, choose_engine(run.config.engine)
    port, job = str(_free_ports(workers)), ["-m", "workbench.runs.execution.distributed", str(run.path), str(notes)]
    if engine == "torch":
        place = ["--nproc-per-node", str(workers), "--master-addr", "127.0.0.1", "--master-port", port]
        command = [sys.executable, "-m", "torch.distributed.run", *place, *job]
    else:
        place = ["-n", str(workers), "--starting-port", port, "--nccl-port", port]
        command = [str(Path(sysconfig.get_path("scripts")) / "mlx.launch"), *place, "--", sys.executable, *job]
    defaults = {
        "OMP_NUM_THREADS": str(max(1, (psutil.cpu_count(logical=False) or 1) // workers)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    # In a session of its own, since it would answer the terminal's Ctrl-C by killing the ranks.
    with (
        (notes / "launcher.log").open("wb") as output,
        subprocess.Popen(
            command,
            env=defaults | child_environment(),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as launcher,
    ):
        try:
            yield launcher
        finally:
            with suppress(psutil.Error):
                left = psutil.Process(launcher.pid).children(recursive=True)
                for process in left:
                    with suppress(psutil.Error):
                        process.kill()
                psutil.wait_procs(left, timeout=_GRACE)
            launcher.kill()


def _calm_launcher(launcher: subprocess.Popen[bytes]) -> bool:
    """mlx.launch keeps a core busy offering input to the ranks, until it finds that they take none."""
    with suppress(OSError):
        return launcher.stdin is not None and os.write(launcher.stdin.fileno(), b"\n") > 0
    return False


def _is_over(notes: Path, workers: int) -> bool:
    """The first rank has ended, or another has without being done. The first may go on saving for long."""

    def ended(rank: int) -> bool:
        return (notes / f"{rank}.started").exists() and not is_held(notes / f"{rank}.lock")

    return ended(0) or any(ended(rank) and _outcome(notes, rank) != _DONE for rank in range(1, workers))


def _outcome(notes: Path, rank: int) -> object:
    """Done, broken, an error with a message for the user, or None for a rank that was killed."""
    with suppress(OSError, EOFError):
        return pickle.loads((notes / f"{rank}.outcome").read_bytes())
    return None


def _relay(run: Run, printed: bytes) -> None:
    if printed and not writes_to(sys.stderr, run.log_path):
        print(printed.decode(errors="replace"), end="", file=sys.stderr, flush=True)


@contextmanager
def _interrupts() -> Iterator[list[int]]:
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    with ExitStack() as stack:
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, lambda number, _: received.append(number)))
        yield received


def _free_ports(count: int) -> int:
    """The first of `count` free ports in a row."""
    for first in random.SystemRandom().sample(range(20_000, 31_000), 100):
        with suppress(OSError), ExitStack() as sockets:
            for port in range(first, first + count):
                sockets.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
    raise Failure("The workers found no free ports on 127.0.0.1.")


def _run_rank(run: Run, notes: Path) -> int:
    def exit_with_watcher() -> None:
        while is_held(notes / "watcher.lock"):
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=exit_with_watcher, daemon=True).start()
    rank = launcher_rank()
    with FileLock(notes / f"{rank}.lock"), run.log_path.open("ab") as log, Path(os.devnull).open("rb") as nothing:
        for stream, file in ((sys.stdin, nothing), (sys.stdout, log), (sys.stderr, log)):
            os.dup2(file.fileno(), stream.fileno())
        (notes / f"{rank}.started").touch()
        from workbench.runs.execution.in_process import train_in_process

        outcome: object = _DONE
        try:
            train_in_process(run, take_lock=False)
        except (InputError, Failure) as error:
            outcome = error
        except KeyboardInterrupt:  # the launcher's signal, after another rank's end
            outcome = _BROKEN
        except Exception as error:
            outcome = _BROKEN
            print(f"Rank {rank}: {''.join(traceback.format_exception_only(error)).strip()}", file=sys.stderr)
        (notes / f"{rank}.outcome").write_bytes(pickle.dumps(outcome))
    return int(outcome != _DONE)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    sys.exit(_run_rank(Run(Path(sys.argv[1])), Path(sys.argv[2])))
