"""Subprocesses that can be killed at any moment and never outlive their owner.

Run as `guard.py PID`, this file kills a process and its descendants once its own stdin closes.
The kernel closes that pipe however the owner dies. The guard is a process of its own because a
child that is stuck in C code runs neither signal handlers nor threads.
"""

import contextlib
import os
import signal
import subprocess
import sys
from typing import Any


class Guarded:
    """Takes the arguments of `subprocess.Popen`."""

    def __init__(self, command: list[str], **options: Any) -> None:
        # Sessions of their own keep the terminal's Ctrl-C away from both processes.
        self._process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, start_new_session=True, **options
        )
        self._guard = subprocess.Popen(
            [sys.executable, "-P", __file__, str(self._process.pid)],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        """End the process and its descendants. Any thread may call this."""
        if self._guard.returncode is None:  # once closed, the pid may be another process's
            kill_tree(self._process.pid)

    def close(self) -> str:
        """Kill the process, free what it held, and say how it ended."""
        if self._guard.returncode is None:
            self.kill()
            self._guard.kill()
            self._guard.communicate()
        code = self._process.wait()
        return f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"


def kill_tree(leader: int) -> None:
    """Kill the leader of a process group, the group, and descendants that have left the group."""
    import psutil

    with contextlib.suppress(psutil.Error):
        for descendant in psutil.Process(leader).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                descendant.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


if __name__ == "__main__":
    for stop in (signal.SIGINT, signal.SIGTERM):  # a job scheduler signals every process
        signal.signal(stop, signal.SIG_IGN)
    sys.stdin.read()
    kill_tree(int(sys.argv[1]))
