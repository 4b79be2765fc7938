"""Builds the native kernel. setup.cfg has everything else."""

import sys
import sysconfig

from setuptools import Extension, setup

# Buffers joined the stable ABI in 3.11, and free-threaded builds have none.
is_stable = sys.version_info >= (3, 11) and not sysconfig.get_config_var("Py_GIL_DISABLED")

kernel = Extension(
    "zero2hf.tensors._kernel",
    ["zero2hf/tensors/_kernel.c"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if is_stable else [],
    extra_compile_args=["-O3", "-fno-fast-math"],
    py_limited_api=is_stable,
    optional=True,  # without a compiler, NumPy does its work
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}} if is_stable else {})
