"""Other builds of torch, each in a folder of the toolchain cache, to put on PYTHONPATH."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tools import toolchains
from tools.errors import output_of

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
UV = shutil.which("uv", path=Path(sys.executable).parent) or "uv"


def install(machine, *requirements, options=()):
    def fill(folder):
        system = ["--python", sys.executable, "--python-platform", f"{machine}-manylinux_2_28"]
        output_of(UV, "pip", "install", *system, *options, "--target", folder, *requirements)

    pins = "-".join(requirement.partition("==")[2] for requirement in requirements)
    return toolchains.cached(f"{machine}-packages-{PYTHON}-{pins}", fill)


def python_path(packages):
    return os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))


def newest_torch():
    """Returns the version, and the folder."""
    command = [UV, "pip", "compile", "--quiet", "--no-deps", "--no-header", "--no-annotate", "-"]
    pin = subprocess.check_output([*command, "--python", sys.executable], input="torch", text=True).strip()
    return pin.partition("==")[2], install("x86_64", pin)
