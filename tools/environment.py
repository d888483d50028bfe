"""Makes the Python environment that ./run and CI work in. It runs before anything is installed.

`python3 -m tools.environment [GROUP ...]` adds pyproject.toml's dependency groups, and prints the bin folder.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import venv
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from tools.errors import ToolError, output_of, run_command

ROOT = Path(__file__).resolve().parent.parent
_SITE_PACKAGES = "import sysconfig; print(sysconfig.get_path('purelib'))"


def prepare(groups: Sequence[str] = ()) -> Path:
    """Returns the environment's Python. It only ever adds to an environment, and never to the caller's."""
    if sys.version_info < (3, 10):  # noqa: UP036
        raise ToolError("torch 2.10 needs Python 3.10 or later: set PYTHON to one")
    own = ROOT / ".venv"
    if Path(sys.prefix).resolve() != own.resolve() and _has_gpu_torch():
        # PyPI has no torch for ROCm, and not JetPack's, so one that already drives a GPU is the one to use.
        folder = ROOT / ".build" / f"env-{_fingerprint(sys.prefix, sys.version)}"
        python = create(folder)
        borrow_packages(python)
        _install_once(python, ["run", *groups], with_uv=False)  # uv would not see the borrowed torch.
    else:
        python = create(own)
        _install_once(python, ["torch", "run", *groups], with_uv=True)
    return python


def create(folder: Path) -> Path:
    python = folder / "bin/python"
    if not (folder / "pyvenv.cfg").exists():
        venv.create(folder, symlinks=True)
    if not python.exists():
        raise ToolError(f"the Python that {folder} was made with is gone: delete that folder")
    if subprocess.run([python, "-c", "import pip"], capture_output=True, check=False).returncode != 0:
        _add_pip(python)
    return python


def borrow_packages(python: Path) -> None:
    """Lets `python` import what this interpreter has installed, behind its own packages."""
    folders = [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    lines = [f"import site; site.addsitedir({json.dumps(folder)})\n" for folder in folders]
    Path(output_of(python, "-c", _SITE_PACKAGES).strip(), "borrowed.pth").write_text("".join(lines))


def pip_install(python: Path, *arguments: str) -> None:
    if not _succeeds(python, "-m", "pip", "install", "--disable-pip-version-check", *arguments):
        raise ToolError(f"pip could not install {' '.join(arguments)}; its messages are above")


def _has_gpu_torch() -> bool:
    probe = "import torch; print(torch.cuda.is_available() and torch.__version__ >= '2.10.dev0')"
    result = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=False)
    return result.stdout.split()[-1:] == ["True"]


def _add_pip(python: Path) -> None:
    if find_spec("ensurepip"):
        output_of(python, "-m", "ensurepip", "--default-pip")  # Or a bare `pip` is the system's.
    elif uv := shutil.which("uv"):
        output_of(uv, "pip", "install", "--python", python, "pip")
    elif find_spec("pip"):
        output_of(sys.executable, "-m", "pip", "--python", python, "install", "pip")
    else:
        raise ToolError("this Python has no pip: install uv, or apt-get install python3-venv")


def _install_once(python: Path, groups: list[str], *, with_uv: bool) -> None:
    stamp = (
        python.parent.parent / f".installed-{_fingerprint((ROOT / 'pyproject.toml').read_text(), *groups)}"
    )
    if stamp.exists():
        return
    print(f"Installing packages in {python.parent.parent}", file=sys.stderr)
    options = [word for group in groups for word in ("--group", group)]
    # uv is far quicker, but reads none of pip's settings, such as a mirror.
    if not (with_uv and _install_with_uv(python, options)):
        pip_install(python, "--quiet", "pip>=25.1")  # The first to know groups.
        pip_install(python, *options)
    for earlier in stamp.parent.glob(".installed-*"):
        earlier.unlink()
    stamp.touch()


def _install_with_uv(python: Path, options: list[str]) -> bool:
    uv = python.with_name("uv")
    if not uv.exists():
        pip_install(python, "--quiet", "uv")
    return _succeeds(uv, "pip", "install", "--python", python, *options)


def _succeeds(*command: str | Path) -> bool:
    return subprocess.run(command, cwd=ROOT, stdout=2, check=False).returncode == 0


def _fingerprint(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:12]


def activated(python: Path) -> dict[str, str]:
    """This process's variables, as `activate` would leave them."""
    path = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])
    return os.environ | {"PATH": path, "VIRTUAL_ENV": str(python.parent.parent)}


if __name__ == "__main__":
    run_command(lambda: print(prepare(sys.argv[1:]).parent))
