"""Name each benchmark size and say where it runs."""

import pytest


def sizes(names, *, tiny, cpu, gpu):
    return pytest.mark.parametrize(
        names,
        [
            pytest.param(*size, marks=getattr(pytest.mark, where), id="-".join(map(str, size)))
            for where, listed in {"tiny": [tiny], "cpu": cpu, "gpu": gpu}.items()
            for size in listed
        ],
    )


def assert_near(actual, expected, tolerance=2e-2):
    """In the 2-norm. The default allows for bf16."""
    assert (actual.float() - expected.float()).norm() <= tolerance * expected.float().norm()
