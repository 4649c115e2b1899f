"""vLLM workers. The trainer talks to them over HTTP and never imports vLLM."""

from ngu.network import survive_timeouts


def register() -> None:
    """vLLM calls this entry point in each of its processes, so it imports as little as it can."""
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory

    survive_timeouts()
    WeightTransferEngineFactory.register_engine("ngu", "ngu.workers.receiver", "Receiver")
