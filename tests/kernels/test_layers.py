import pytest
import torch

from ngu.kernels.matmul import accumulate, project
from ngu.kernels.norm import add_norm
from ngu.kernels.rope import rope, to_turns
from ngu.kernels.swiglu import swiglu
from tests.kernels.compare import DTYPES, assert_near, assert_same_op

pytestmark = pytest.mark.parametrize("dtype", DTYPES)


def rms_norm(x, weight):
    return weight * x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


@pytest.mark.parametrize(("tokens", "width"), [(1, 1), (3, 1023), (2, 1025)])
def test_swiglu(kernels, dtype, tokens, width):
    def reference(x):
        return [x[:, :width] / (1 + torch.exp(-x[:, :width])) * x[:, width:]]

    gate_up = 3 * torch.randn(tokens, 2 * width, device=kernels, dtype=dtype)
    assert_same_op(lambda x: [swiglu(x)], reference, gate_up)


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize(("tokens", "hidden"), [(1, 7), (11, 576), (3, 2560)])
def test_add_norm(kernels, dtype, tokens, hidden, has_residual, monkeypatch):
    def reference(x, residual, weight):
        total = x if residual is None else x + residual
        return rms_norm(total, weight), total

    monkeypatch.setattr("ngu.kernels.norm.BACKWARD_PROGRAMS", 4)  # so that programs loop
    x, residual = torch.randn(2, tokens, hidden, device=kernels, dtype=dtype)
    weight = torch.randn(hidden, device=kernels, dtype=dtype)
    inputs = x, residual if has_residual else None, weight
    assert_same_op(lambda *inputs: add_norm(*inputs, 1e-6), reference, *inputs)


@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (16, 8, 128), (1, 1, 24)])
def test_rope(kernels, dtype, heads, kv_heads, size, has_norm):
    qkv = torch.randn(5, heads + 2 * kv_heads, size, device=kernels, dtype=dtype)
    angles = 9 * torch.rand(5, size // 2, device=kernels)
    turns = to_turns(angles)
    norm = torch.randn(2, size, device=kernels, dtype=dtype) if has_norm else None

    def turn(x):
        z = torch.complex(*x.chunk(2, dim=-1)) * torch.exp(1j * angles.double())[:, None]
        return torch.cat([z.real, z.imag], dim=-1)

    def reference(qkv, norm):
        q, k, v = qkv.split([heads, kv_heads, kv_heads], dim=1)
        if norm is not None:
            q, k = rms_norm(q, norm[0]), rms_norm(k, norm[1])
        return turn(q), torch.cat([turn(k), v], dim=1)

    assert_same_op(lambda qkv, norm: rope(qkv, kv_heads, turns, norm, 1e-6), reference, qkv, norm)

    cache = torch.zeros(2 * kv_heads, 9, size, device=kernels, dtype=dtype).transpose(0, 1)
    slots = torch.tensor([7, 0, 3, 8, 1], device=kernels)
    q, _ = rope(qkv, kv_heads, turns, norm, 1e-6, cache, slots)
    expected_q, kv = reference(qkv.double(), norm)
    assert_near(q, expected_q, dtype)
    assert_near(cache, torch.zeros_like(cache).double().index_copy(0, slots, kv), dtype)


@pytest.mark.parametrize("avx512", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("outputs", [24, 48, 1030])
@torch.no_grad()
def test_project_at_any_number_of_rows(device, dtype, outputs, transposed, avx512, monkeypatch):
    monkeypatch.setattr("ngu.kernels.matmul.AVX512", avx512)
    weight = torch.randn(outputs, 40).to(device, dtype)
    for rows in [*range(1, 52), 129]:
        x = (torch.randn(40, rows).T if transposed else torch.randn(rows, 40)).to(device, dtype)
        expected = x.double() @ weight.double().T
        assert_near(project(x, weight), expected, dtype)
        assert_near(project(x, weight, weight[:, 0]), expected + weight[:, 0], dtype)
        assert_near(project(x, weight.T.contiguous().T), expected, dtype)


@pytest.mark.parametrize("rows", [1, 1100])
def test_products(device, dtype, rows):
    x, weight = torch.randn(rows, 40).to(device, dtype), torch.randn(24, 40).to(device, dtype)
    bias = torch.randn(24).to(device, dtype)
    expected = x.double() @ weight.double().T
    assert_near(project(x, weight, bias), expected + bias, dtype)

    total = torch.full((rows, 24), 1000.0, device=device)  # bf16 would lose the sums in this
    for _ in range(3):
        accumulate(total, x, weight.T)
    assert_near(total, 1000 + 3 * expected)
