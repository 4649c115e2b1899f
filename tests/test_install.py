"""The package installs from a wheel, an sdist and a git URL, and trains outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny

ROOT = Path(__file__).parents[1]
SOURCES = ("ngu", "kernels", "csrc", "pyproject.toml", "setup.py", "MANIFEST.in", "README.md")
TRAIN = """
import sys
from pathlib import Path

from ngu.config import Config
from ngu.settings import read_settings
from ngu.train import train

def has_an_a(completions, **_):
    return [float("a" in text) for text in completions]

small = {"model": "model", "out": "run", "steps": 1, "eval_every": 0, "max_new_tokens": 4}
small |= {"tensorboard": False, "reward_workers": 1, "device": "cpu"}
train(Config(**read_settings("quickstart") | small), reward_funcs=has_an_a)

# An editable install could stand in for whatever the package lacks.
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] == "ngu" and getattr(module, "__file__", None):
        assert Path(module.__file__).resolve().is_relative_to(Path("site").resolve()), module
"""


def call(*command, cwd, **environment):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments, cwd):
    offline = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir")
    call(sys.executable, "-m", "pip", *arguments, *offline, cwd=cwd)


@pytest.fixture
def checkout(tmp_path):
    """The sources as a fresh clone has them, with nothing built."""
    copy = tmp_path / "checkout"

    def skip(folder, names):
        if Path(folder) == ROOT:
            return set(names) - set(SOURCES)
        return shutil.ignore_patterns("*.so", "__pycache__")(folder, names)

    return shutil.copytree(ROOT, copy, symlinks=True, ignore=skip)


@pytest.mark.install
@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_an_installed_package_trains_with_the_quickstart_preset(form, checkout, tmp_path):
    if form == "git":
        author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "All"]):
            call("git", *command, cwd=checkout)
        source = f"git+{checkout.as_uri()}"
    else:
        build = f"from setuptools import build_meta; build_meta.build_{form}('..')"
        call(sys.executable, "-c", build, cwd=checkout)
        (source,) = tmp_path.glob("ngu-*")
    pip("install", "--target", "site", source, cwd=tmp_path)
    shutil.rmtree(checkout)
    assert {path.name.partition("-")[0] for path in (tmp_path / "site").iterdir()} == {"ngu"}

    tiny.save(tmp_path / "model")
    call(sys.executable, "-c", TRAIN, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert (tmp_path / "run/checkpoint-1/model.safetensors").exists()


def test_a_bare_checkout_hides_neither_transformers_nor_its_kernels_package(checkout, tmp_path):
    imports = "import ngu.kernels.loss, transformers; transformers.LlamaForCausalLM"
    call(sys.executable, "-c", imports, cwd=checkout)

    package = tmp_path / "site/kernels/__init__.py"
    package.parent.mkdir(parents=True)
    package.touch()
    where = "import kernels; print(kernels.__file__)"
    found = call(sys.executable, "-c", where, cwd=checkout, PYTHONPATH=str(tmp_path / "site"))
    assert found.strip() == str(package)
