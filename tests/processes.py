"""Waiting for other processes."""

import contextlib
import time
from multiprocessing import resource_tracker

import psutil


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def started_here():
    """All descendants but multiprocessing's tracker, which a progress bar's lock starts."""
    tracker = resource_tracker._resource_tracker._pid
    return [child for child in psutil.Process().children(recursive=True) if child.pid != tracker]


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True
