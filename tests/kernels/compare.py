"""Check an op against a float64 reference that shares no code with it."""

import pytest
import torch

# The interpreter's bf16 arithmetic is wrong, so bf16 is tested only on a GPU.
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
# Relative error in the 2-norm: a few roundings of 2^-24 or 2^-9, and approximate exp and rsqrt.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1e-2}


def assert_near(actual, expected, dtype=torch.float32):
    assert actual.shape == expected.shape
    error = (actual.double().cpu() - expected.cpu()).norm()
    assert error <= TOLERANCE[dtype] * expected.norm().item()


def assert_same_op(op, reference, *inputs):
    """Values, and the gradients of every input that is not None."""
    ours = [x if x is None else x.clone().requires_grad_() for x in inputs]
    wide = [x if x is None else x.double().requires_grad_() for x in inputs]
    outputs, expected = op(*ours), reference(*wide)
    slopes = [torch.randn_like(output) for output in outputs]
    torch.autograd.backward(outputs, slopes)
    torch.autograd.backward(expected, [slope.double() for slope in slopes])
    for actual, wanted in zip(outputs, expected, strict=True):
        assert_near(actual.detach(), wanted.detach(), inputs[0].dtype)
    for actual, wanted in zip(ours, wide, strict=True):
        if actual is not None:
            assert_near(actual.grad, wanted.grad, inputs[0].dtype)
