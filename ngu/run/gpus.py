"""Read each GPU of this machine through NVML, on a thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

EVERY_S = 2.0

Readings = list[dict[str, Any]]


@contextmanager
def watching_gpus(note: Callable[[Readings], None]) -> Iterator[None]:
    """Does nothing on a machine without NVIDIA's driver. GPUs are numbered as by nvidia-smi."""
    import pynvml

    if not _start(pynvml):
        yield
        return
    stopped = threading.Event()

    def watch() -> None:
        with suppress(OSError, pynvml.NVMLError):  # a full disk is for the loop to report
            while not stopped.wait(EVERY_S):
                note([_read(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())])

    thread = threading.Thread(target=watch, name="ngu-gpus", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
        pynvml.nvmlShutdown()


def _start(nvml: Any) -> bool:
    try:
        nvml.nvmlInit()
    except nvml.NVMLError:
        return False
    return True


def _read(nvml: Any, index: int) -> dict[str, Any]:
    """A figure that the GPU does not give, as under MIG, is left out."""
    figures: dict[str, Callable[[Any], float]] = {
        "utilisation": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
        "memory_gb": lambda gpu: round(nvml.nvmlDeviceGetMemoryInfo(gpu).used / 1e9, 2),
        "power_w": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    }
    reading: dict[str, Any] = {"gpu": index}
    for name, read in figures.items():
        with suppress(nvml.NVMLError):
            reading[name] = read(nvml.nvmlDeviceGetHandleByIndex(index))
    return reading
