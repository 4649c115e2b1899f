"""For tests: lets vLLM's own wheel serve on a CPU. It relies on private names of version 0.36.0."""


def platform():
    return "ngu_vllm_cpu.platform.TorchCpuPlatform"
