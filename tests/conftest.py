import os

import pytest
import torch

# Triton reads this as it defines each kernel, so it must be set before any is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Tiny models gain nothing from threads, in this process or in those that tests start.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture
def device():
    """Where Triton kernels run: the GPU if there is one, else the CPU through the interpreter."""
    torch.manual_seed(0)
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=["twins", "triton"])
def kernels(request, device, monkeypatch):
    """Runs a test once on each set of kernels, and gives the device for it."""
    if request.param == "twins":
        return torch.device("cpu")
    monkeypatch.setattr("ngu.kernels.dispatch.runs_triton", lambda tensor: True)
    return device


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests import tiny

    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def lab(tiny_folder, tmp_path, monkeypatch):
    from tests.runs import Lab  # it imports the kernels

    return Lab(tiny_folder, tmp_path, monkeypatch)
