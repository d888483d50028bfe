"""Python and torch on processors that we do not have, through qemu-user."""

import shutil
import sys
from importlib.metadata import version

from tests.packaging import wheels
from tools import toolchains

# The oldest torch that we support, and the last whose aarch64 wheel on PyPI needs no CUDA libraries.
ARM_TORCH = "2.10.0"


def x86_python(cpu):
    return [_qemu("x86_64"), "-cpu", cpu, sys.executable]


def arm_python(cpu):
    prefix = toolchains.conda(
        f"python={wheels.PYTHON}", options=("--platform", "linux-aarch64"), suffix="-aarch64"
    )
    pins = [f"{name}=={version(name)}" for name in ("kernels", "pytest")]
    requirements = [f"torch=={ARM_TORCH}", *pins, "nvidia-cuda-runtime==13.0.96"]
    packages = wheels.install("aarch64", *requirements, options=["--compile-bytecode"])
    sysroot = toolchains.manylinux_compiler("aarch64").parents[1] / "aarch64-conda-linux-gnu/sysroot"
    libraries = f"{prefix / 'lib'}:{packages / 'nvidia/cu13/lib'}"
    variables = ["-E", f"PYTHONPATH={wheels.python_path(packages)}", "-E", f"LD_LIBRARY_PATH={libraries}"]
    return [_qemu("aarch64"), "-cpu", cpu, "-L", sysroot, *variables, prefix / "bin/python"]


def _qemu(machine):
    program = shutil.which(f"qemu-{machine}")
    assert program, f"no qemu-{machine}: apt-get install qemu-user"
    return program
