"""CUDA graphs, captured when a shape is first met."""

import logging
import warnings
from collections.abc import Callable, Hashable

import torch

log = logging.getLogger(__name__)


class Graphs:
    """Runs functions that read and write only tensors at fixed addresses."""

    def __init__(self, device: torch.device) -> None:
        self.enabled = device.type == "cuda"
        self.graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        if self.enabled:
            self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def run(self, key: Hashable, function: Callable[[], None]) -> None:
        if key in self.graphs:
            self.graphs[key].replay()
        elif not self.enabled:
            function()
        else:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                # This call does the work, and compiles kernels on the way. A capture only records.
                if _waits_for_gpu(function):
                    log.info("This model reads values back as it runs, so no CUDA graphs are used.")
                    self.enabled = False
                else:
                    graph = torch.cuda.CUDAGraph()
                    # It first frees what the learner has cached, which the pool cannot use.
                    with torch.cuda.graph(graph, self.pool, self.stream, "thread_local"):
                        function()
                    self.graphs[key] = graph
            torch.cuda.current_stream().wait_stream(self.stream)


def _waits_for_gpu(function: Callable[[], None]) -> bool:
    """Call `function` and say whether it synchronised, as some mixtures of experts do."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing" in str(warning.message) for warning in caught)
