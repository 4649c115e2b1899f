"""From logits to a token and its log-prob, beside the two usual ways in PyTorch."""

import torch

from bench.cases import assert_near, sizes
from bench.timing import graphed
from ngu.kernels.sample import sample

STEPS = 4  # each with its own logits, so that no processor cache holds them all


@sizes(
    "rows, vocabulary",
    tiny=(2, 300),
    cpu=[(8, 49_152), (64, 151_936)],
    gpu=[(64, 151_936), (1024, 151_936)],
)
def test_sampling(compare, target, rows, vocabulary):
    device, dtype = target
    steps = 3 * torch.randn(STEPS, rows, vocabulary, device=device, dtype=dtype)
    keys = torch.arange(rows, device=device)

    def ours():
        return [sample(raw, keys, 1.0, None) for raw in steps]

    def race():  # what torch.multinomial and vLLM's default do
        for raw in steps:
            p = raw.softmax(1, dtype=torch.float32)
            p.gather(1, (p / torch.empty_like(p).exponential_()).argmax(1, keepdim=True)).log()

    def inverse_cdf():
        for raw in steps:
            p = raw.softmax(1, dtype=torch.float32)
            tokens = torch.searchsorted(p.cumsum(1), torch.rand(rows, 1, device=device))
            p.gather(1, tokens.clamp(max=vocabulary - 1)).log()

    tokens, logps = ours()[0]
    assert_near(logps, steps[0].float().log_softmax(1)[keys, tokens], 1e-5)
    peers = {"exponential_race": graphed(race, device), "inverse_cdf": graphed(inverse_cdf, device)}
    compare(graphed(ours, device), peers, moved=steps[0].nbytes, repeats=STEPS)
