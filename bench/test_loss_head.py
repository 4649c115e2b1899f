"""The LM head and loss, forward and backward, beside PyTorch, TRL and Liger."""

import importlib.util

import torch

from bench.cases import assert_near, sizes
from ngu.kernels.loss import Head, Objective, head_loss
from ngu.memory import WISHES


@sizes(
    "tokens, size, vocabulary",
    tiny=(8, 16, 99),
    cpu=[(64, 576, 49_152), (512, 576, 49_152)],
    gpu=[(2048, 896, 151_936), (32_768, 896, 151_936), (32_768, 2560, 151_936)],
)
def test_loss_head(compare, target, tokens, size, vocabulary):
    device, dtype = target
    hidden = torch.randn(tokens, size, device=device, dtype=dtype).requires_grad_()
    weight = (
        torch.randn(vocabulary, size, device=device, dtype=dtype) / size**0.5
    ).requires_grad_()
    targets = torch.randint(vocabulary, (tokens,), device=device)
    advantages, chunk = torch.randn(tokens, device=device), WISHES[device.type].head_chunk
    logp = head_loss(hidden, Head(weight), targets, chunk)
    total = torch.zeros(vocabulary, size, device=device)

    def ours():
        states = hidden.detach().clone()
        objective = Objective(advantages, logp, None, 0.0, tokens)
        head_loss(states, Head(weight), targets, chunk, objective, total)
        return states, total

    def gradients(losses):
        return torch.autograd.grad(losses.sum() / tokens, (hidden, weight))

    def pytorch():
        losses = torch.nn.functional.cross_entropy(hidden @ weight.T, targets, reduction="none")
        return gradients(advantages * losses)

    def trl():
        from trl.kernels.chunked_logprob import ChunkedLogProbFunction
        from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE as chunk_size

        options = (1.0, chunk_size, None, 1.0, (), None, None, None)  # no entropy or other extras
        return gradients(
            -advantages * ChunkedLogProbFunction.apply(hidden, weight, None, targets, *options)[0]
        )

    def liger():  # it holds the full logits, one position longer than the targets
        from liger_kernel.transformers.grpo_loss import triton_grpo_loss

        logits = torch.cat([hidden, hidden[:1]]) @ weight.T
        one = advantages.new_ones(1)
        losses = triton_grpo_loss(logits[None], None, None, targets[None], one, None, 1.0, 0.0)[0]
        return gradients(advantages * losses[0])

    peers = {"pytorch": pytorch}
    if importlib.util.find_spec("trl"):
        peers["trl"] = trl
    if device.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        peers["liger"] = liger
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    mine = ours()
    extra = (torch.cuda.max_memory_allocated() - before) if device.type == "cuda" else None
    for peer in peers.values():
        for actual, expected in zip(mine, peer(), strict=True):
            assert_near(actual, expected, 5e-2)

    info = compare(ours, peers, flops=6 * tokens * size * vocabulary, tokens=tokens, pairs=6)
    if extra:
        info["gb_beyond_inputs"] = round(extra / 1e9, 2)
        info["gb_of_fp32_weight_gradient"] = round(total.nbytes / 1e9, 2)
