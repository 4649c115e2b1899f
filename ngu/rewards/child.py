"""A guarded Python subprocess, with a connection to it.

multiprocessing and its pools either fork, which is unsafe once CUDA has started, or run the
user's `__main__` again, and none of them ends a stuck worker after its owner is killed.
"""

import contextlib
import importlib
import json
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from ngu.guard import Guarded

_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop());"
    "from ngu.rewards.child import _main; _main()"
)


class Child(Guarded):
    """Runs `serve(connection)` on the main thread of a new interpreter."""

    def __init__(self, serve: Callable[[Connection], None], *shared_fds: int) -> None:
        self.connection, theirs = Pipe()
        path = [*map(str, sys.path), str(Path(__file__).parents[2])]
        arguments = [serve.__module__, serve.__name__, str(theirs.fileno()), json.dumps(path)]
        with theirs:
            super().__init__(
                [sys.executable, "-P", "-u", "-c", _BOOT, *arguments],
                pass_fds=(theirs.fileno(), *shared_fds),
                env={"OMP_NUM_THREADS": "1", **os.environ},  # the cores are the trainer's
            )

    def close(self) -> str:
        ending = super().close()
        self.connection.close()
        return ending


def _main() -> None:
    module, name, fd = sys.argv[1:]
    del sys.argv[1:]  # a user's file may parse the command line
    os.set_inheritable(int(fd), False)
    with contextlib.suppress(OSError):  # out of memory, the kernel kills this and not the trainer
        Path("/proc/self/oom_score_adj").write_text("1000")
    connection = Connection(int(fd))
    with contextlib.suppress(EOFError, ConnectionError):
        getattr(importlib.import_module(module), name)(connection)
    os._exit(0)  # without waiting for a user's threads
