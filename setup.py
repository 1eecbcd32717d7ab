"""Builds the native extension. The package's metadata is in pyproject.toml."""

import sys
from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

if sys.platform == "win32":
    compile_flags, link_flags = ["/O2", "/fp:precise"], []
else:
    # Fused multiply-adds would make the random draws differ between processors.
    compile_flags = ["-O3", "-ffp-contract=off", "-pthread", "-Wall", "-Wextra"]
    # Nothing reads the floating-point status flags. Saying so lets GCC vectorise rounding.
    compile_flags.append("-fno-trapping-math")
    link_flags = ["-pthread"]

ParallelCompile("MAX_JOBS", max=8).install()

setup(
    ext_modules=[
        Pybind11Extension(
            "torchfedshard._native",
            sorted(glob("csrc/*/*.cpp")),
            depends=sorted(glob("csrc/*/*.h")),
            cxx_std=17,
            extra_compile_args=compile_flags,
            extra_link_args=link_flags,
        )
    ]
)
