"""A Python subprocess that can be killed at any moment and never outlives its owner.

multiprocessing and its pools either fork, which is unsafe once CUDA has started, or run the
user's `__main__` again, and none of them ends a stuck worker after its owner is killed.
"""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from ngu.rewards import guard

_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop());"
    "from ngu.rewards.child import _main; _main()"
)


class Child:
    """Runs `serve(connection)` on the main thread of a new interpreter."""

    def __init__(self, serve: Callable[[Connection], None], *shared_fds: int) -> None:
        self.connection, theirs = Pipe()
        path = [*map(str, sys.path), str(Path(__file__).parents[2])]
        arguments = [serve.__module__, serve.__name__, str(theirs.fileno()), json.dumps(path)]
        # Sessions of their own keep the terminal's Ctrl-C away from both processes.
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _BOOT, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), *shared_fds),
                start_new_session=True,
                env={"OMP_NUM_THREADS": "1", **os.environ},  # the cores are the trainer's
            )
        self._guard = subprocess.Popen(
            [sys.executable, "-P", guard.__file__, str(self._process.pid)],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        """End the child and its descendants. Any thread may call this."""
        if self._guard.returncode is None:  # once closed, the pid may be another process's
            guard.kill_tree(self._process.pid)

    def close(self) -> str:
        """Kill the child, free what it held, and say how it ended."""
        self.kill()
        self._guard.kill()
        self._guard.communicate()
        self.connection.close()
        code = self._process.wait()
        return f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"


def _main() -> None:
    module, name, fd = sys.argv[1:]
    del sys.argv[1:]  # a user's file may parse the command line
    os.set_inheritable(int(fd), False)
    connection = Connection(int(fd))
    with contextlib.suppress(EOFError, ConnectionError):
        getattr(importlib.import_module(module), name)(connection)
    guard.kill_tree(os.getpid())
