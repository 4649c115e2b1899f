"""Real vLLM servers for tests and benchmarks: on the second GPU, or else on the CPU."""

import json
import os
import shutil
import socket
import time
import urllib.request
from pathlib import Path

import psutil
import torch

from ngu.guard import Guarded

ON_GPUS = torch.cuda.device_count() > 1
PROGRAM = shutil.which("vllm") if ON_GPUS else str(Path(__file__).parent / "cpu_plugin/vllm")
EXTRA = "--gpu-memory-utilization 0.2" if ON_GPUS else ""  # several share the one GPU
DEVICE = "cuda" if ON_GPUS else "cpu"


class Server:
    """Started as a user would start one to attach to."""

    def __init__(self, model, log, dtype="float32"):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.log, self.process = f"http://127.0.0.1:{port}", log, None
        self.command = [
            *(PROGRAM, "serve", str(model), "--host", "127.0.0.1", "--port", str(port)),
            *("--dtype", dtype, "--max-model-len", "512", *EXTRA.split()),
            *("--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"),
            *("--weight-transfer-config", '{"backend": "ngu"}', "--disable-uvicorn-access-log"),
        ]

    def start(self):
        if not (self.process and self.process.alive):
            self.close()
            settings = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1"}
            environment = os.environ | settings | {"CUDA_VISIBLE_DEVICES": "1"}
            with open(self.log, "ab") as log:
                self.process = Guarded(self.command, env=environment, stdout=log, stderr=log)

    def wait(self):
        while True:
            assert self.process.alive, Path(self.log).read_text()[-3000:]
            try:
                return self.call("/is_paused")
            except OSError:
                time.sleep(0.2)

    def call(self, route, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + route, data, {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)

    def signal(self, number):
        leader = psutil.Process(self.process._process.pid)
        for process in (leader, *leader.children(recursive=True)):
            process.send_signal(number)

    def close(self):
        if self.process:
            self.process.close()
