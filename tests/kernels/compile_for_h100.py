"""Compile every kernel that a sampler and a learner launch for sm_90, with no GPU.

The real code runs on the meta device, and each launch compiles with its real arguments instead of
running. Prints each kernel's registers and spilled bytes as JSON. Run it without the interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import KernelInterface

from bench.shapes import CONTEXT, random_model
from ngu.kernels import dispatch
from ngu.kernels.advantages import token_advantages
from ngu.kernels.loss import Objective, head_loss
from ngu.kernels.paged_context import AttentionRule, tile_rows
from ngu.learner.weights import Weights
from ngu.model.fused import FusedModel
from ngu.model.tree import Tree
from ngu.sampler.runner import Runner
from ngu.sampler.steps import Geometry

META = torch.device("meta")
KINDS = defaultdict(lambda: "*", {int: "i", float: "fp", type(None): "constexpr"})


class Hopper:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def launch_everything(shape):
    original = random_model(shape, META, num_hidden_layers=2)
    config, model = original.config, FusedModel(original)
    # The tiny shape stands for the rarer variants: fp32, a window and soft caps.
    dtype, cap = (torch.float32, 30.0) if shape == "tiny" else (torch.bfloat16, None)
    weights = Weights(model, dtype, 0.0)
    head = replace(model.head, cap=cap)
    if cap:
        model.layers[0].scores = AttentionRule(0.25, 100, cap)

    kv_heads = config.num_key_value_heads
    cache = torch.empty(2, 2 * kv_heads, 1 << 16, config.head_dim, dtype=dtype, device=META)
    geometry = Geometry(16, tile_rows(config.num_attention_heads // kv_heads), CONTEXT, True)
    runner = Runner(model, cache, geometry, 0.7, 2048, (2048, 12_000))
    runner.head = head
    for rows, decoding in [(8, True), (1024, True), (2048, False)]:
        runner._forward(rows, decoding)

    tree = Tree([np.arange(40)], META)
    hidden = model(tree.tokens, tree.positions, tree)
    ones = torch.ones(40, device=META)
    for objective in (
        None,
        Objective(ones, ones, None, 0.0, 9),
        Objective(ones, ones, ones, 0.1, 9),
    ):
        head_loss(hidden.detach(), head, tree.tokens, 64, objective)
    hidden.backward(hidden)
    del weights
    for cap in (None, 1.0):
        token_advantages(
            ones.double(), tree.tokens, ones.double(), *[tree.tokens] * 2, 9, 10.0, cap
        )


def usage(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        text = subprocess.check_output([tool, "--dump-resource-usage", file.name], text=True)
    found = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", text)}
    return {
        "kernel": kernel.name,
        "registers": found["REG"],
        "spilled": found["STACK"] + found["LOCAL"],
        "shared": kernel.metadata.shared,
    }


def main():
    compiled = {}

    def compile_instead(kernel, grid):
        def launch(*args, **kwargs):
            result = kernel.run(*args, grid=grid, warmup=True, **kwargs)
            compiled[result.hash] = result
            # An annotation overrides a value's own type, and the launch would then fail.
            for name, value in zip(kernel.arg_names, args, strict=False):
                kind = result.src.signature[name]
                assert kind == "constexpr" or kind.startswith(KINDS[type(value)]), (name, kind)

        return launch

    triton.runtime.driver.set_active(Hopper())
    KernelInterface.__getitem__ = compile_instead
    dispatch.runs_triton = lambda tensor: True
    report = {}
    for shape in sys.argv[1:]:
        compiled.clear()
        launch_everything(shape)
        report[shape] = [usage(kernel) for kernel in compiled.values()]
    print(json.dumps(report))


if __name__ == "__main__":
    main()
