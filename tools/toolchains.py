"""Installs pinned tools from conda-forge into a cache that all checkouts share, on first use."""

import fcntl
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tools.errors import ToolError, output_of

_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("LANEWISE_TOOLCHAINS") or _USER_CACHE / "lanewise").absolute()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Makes other processes wait their turn."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def cached(name: str, install: Callable[[Path], object]) -> Path:
    """The folder that `install` fills, once. An interrupted install starts afresh. Put versions in `name`."""
    folder = CACHE / name
    with locked(CACHE / f"{name}.lock"):
        if not (folder / ".complete").exists():
            print(f"Installing {name} in {CACHE}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            install(folder)
            (folder / ".complete").touch()
    return folder


def conda(*packages: str, options: tuple[str, ...] = (), suffix: str = "") -> Path:
    def install(folder: Path) -> None:
        client = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if client is None:
            raise ToolError(f"{packages[0]} comes from conda-forge: put micromamba, mamba or conda on PATH")
        channel = ("--override-channels", "--channel", "conda-forge")
        output_of(client, "create", "--yes", "--prefix", folder, *channel, *options, *packages)

    return cached(packages[0].replace("=", "-") + suffix, install)


def rocm_device_libs() -> Path:
    return conda("rocm-device-libs=6.4.3", options=("--no-deps",)) / "lib/amdgcn/bitcode"


def manylinux_compiler(machine: str) -> Path:
    """A g++ whose output needs no more than glibc 2.28. It runs on x86_64."""
    platform, version = {"x86_64": ("linux-64", "13"), "aarch64": ("linux-aarch64", "14.3.0")}[machine]
    folder = conda(f"gxx_impl_{platform}={version}", f"sysroot_{platform}=2.28")
    for specs in folder.glob("lib/gcc/*/*/specs"):  # conda has every link record its own lib folder.
        rules, changes = re.subn(r"%\{!static:-rpath [^}]*\}", "", specs.read_text())
        if changes:
            specs.write_text(rules)
    return folder / "bin" / f"{machine}-conda-linux-gnu-g++"
