"""Builds the native extension. The package's metadata is in pyproject.toml."""

import sys
from glob import glob
from pathlib import Path
from tempfile import TemporaryDirectory

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

# Releases of libjpeg-turbo before 2.1 have faults in skipping rows.
USES_LIBJPEG_TURBO = """
#include <stdio.h>
#include <jpeglib.h>
#if LIBJPEG_TURBO_VERSION_NUMBER < 2001000
#error "this is not libjpeg-turbo 2.1 or later"
#endif
int main(void) { return (int)jpeg_skip_scanlines(NULL, 0); }
"""


class BuildWithLibjpeg(build_ext):
    """Links libjpeg-turbo if the compiler finds it. Otherwise Pillow decodes all images."""

    def build_extension(self, extension: Pybind11Extension) -> None:
        if self.finds_libjpeg():
            extension.define_macros.append(("TFS_LIBJPEG", None))
            extension.libraries.append("jpeg")
        super().build_extension(extension)

    def finds_libjpeg(self) -> bool:
        with TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text(USES_LIBJPEG_TURBO)
            try:
                objects = self.compiler.compile([str(source)], output_dir=folder)
                self.compiler.link_executable(objects, "probe", folder, libraries=["jpeg"])
            except (CompileError, LinkError):
                self.warn("libjpeg-turbo was not found, so Pillow will decode JPEG files")
                return False
        return True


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
    cmdclass={"build_ext": BuildWithLibjpeg},
    ext_modules=[
        Pybind11Extension(
            "torchfedshard._native",
            sorted(glob("csrc/*/*.cpp")),
            depends=sorted(glob("csrc/*/*.h")),
            cxx_std=17,
            extra_compile_args=compile_flags,
            extra_link_args=link_flags,
        )
    ],
)
