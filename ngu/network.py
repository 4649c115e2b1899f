"""Where gloo and NCCL listen."""

import ipaddress
import os

from ngu.config import Config


def prepare_collectives(config: Config) -> None:
    """Call it before making any group. Each library stays on loopback if its peers allow."""
    survive_timeouts()
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if config.sampler != "vllm" or is_loopback(config.sync_address):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def survive_timeouts() -> None:
    """Or a time-out in weight sync, which we recover from, would later abort the process.

    It must come before the process's first NCCL group, in workers too.
    """
    os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
