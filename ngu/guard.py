"""Subprocesses and folders that never outlive their owner.

Run as a script, this file starts a command, and kills it once its own stdin gets a byte or
closes. The kernel closes that pipe however the owner dies. The guard is a process of its own
because a child that is stuck in C code runs neither signal handlers nor threads. It is the
parent so that it inherits orphans, such as daemons and whatever a crashed command had started.
"""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_COMMAND = "NGU_GUARDED"  # not in its arguments, where `pkill -f` would match the guard too
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl


class Guarded:
    """Takes the arguments of `subprocess.Popen`."""

    def __init__(
        self, command: list[str], env: Mapping[str, str] = os.environ, **options: Any
    ) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            env={**env, _COMMAND: json.dumps(command)},
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # which keeps the terminal's Ctrl-C away
            **options,
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        """End the process and its descendants. Any thread may call this."""
        assert self._process.stdin
        self._process.send_signal(signal.SIGCONT)  # a stopped guard would do nothing
        with contextlib.suppress(BrokenPipeError, ValueError):  # it has ended, or is closed
            self._process.stdin.write(b"\n")

    def close(self) -> str:
        """Kill the process, free what it held, and say how it ended."""
        with self._process:
            self.kill()
        code = self._process.returncode
        if (number := -code if code < 0 else code - 128) in signal.valid_signals():
            return f"signal {number}, {signal.strsignal(number)}"
        return f"exit code {code}"


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """Unlike `tempfile`'s, it is removed even if its owner is killed."""
    folder = tempfile.mkdtemp(prefix="ngu-")
    command = ["sh", "-c", 'trap "" INT TERM; read _; rm -rf -- "$0"', folder]
    sweeper = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    try:
        yield Path(folder)
    finally:
        sweeper.communicate(b"\n")


def signal_on_parents_death(number: int) -> None:
    """For a `preexec_fn`."""
    _prctl(_PR_SET_PDEATHSIG, number)


def _guard(command: list[str]) -> int:
    """Returns the command's status, in a shell's form, once no descendant is left."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    for stop in (signal.SIGINT, signal.SIGTERM):  # a job scheduler signals every process
        signal.signal(stop, lambda *_: None)  # the command would inherit SIG_IGN
    child = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        close_fds=False,
        start_new_session=True,
        preexec_fn=lambda: signal_on_parents_death(signal.SIGKILL),
    )
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)  # those were for the command

    def watch() -> None:
        os.read(0, 1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(child.pid, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    while (ended := os.wait())[0] != child.pid:
        pass
    with contextlib.suppress(ChildProcessError):  # none is left
        while os.waitpid(-1, os.WNOHANG)[0] or (_kill_descendants() and os.wait()):
            pass
    code = os.waitstatus_to_exitcode(ended[1])
    return code if code >= 0 else 128 - code


def _kill_descendants() -> bool:
    """Returns whether there was one that may be killed."""
    import psutil

    killed = False
    for descendant in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            descendant.kill()
            killed = True
    return killed


if __name__ == "__main__":
    os._exit(_guard(json.loads(os.environ.pop(_COMMAND))))
