"""Builds the C++ prompt queue. All other metadata is in pyproject.toml."""

from glob import glob

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

setup(
    ext_modules=[
        Pybind11Extension(
            "ngu._queue",
            ["csrc/binding.cpp"],
            depends=sorted(glob("csrc/*.h")),
            cxx_std=17,
            extra_compile_args=["-O3"],
        )
    ]
)
