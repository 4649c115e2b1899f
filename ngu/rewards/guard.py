"""Run as `guard.py PID`, this kills a process and its descendants once its own stdin closes.

The kernel closes that pipe however the owner dies. The guard is a process of its own because a
child that is stuck in C code runs neither signal handlers nor threads.
"""

import contextlib
import os
import signal
import sys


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
