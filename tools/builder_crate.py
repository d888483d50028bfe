"""Compiles check-config, create-pyproject and check-abi from Hugging Face's kernel-builder crate.

Its other commands need a Hub client, TLS, libgit2 and a Python parser, which are most of the time to compile.
"""

import os
import re
import shutil
import tempfile
from pathlib import Path

from tools import toolchains
from tools.errors import ToolError, output_of

NAME, VERSION = "hf-kernel-builder", "0.16.2"
_UNUSED = ("clap-markdown", "clap_complete", "git2", "hf-hub", "indicatif", "reqwest", "rustpython-parser")


def program() -> Path:
    return toolchains.cached(f"kernel-builder-{VERSION}", _install) / "bin/kernel-builder"


def _install(folder: Path) -> None:
    if shutil.which("cargo") is None:
        raise ToolError("kernel-builder is a Rust crate: install Rust, so that cargo is on PATH")
    with tempfile.TemporaryDirectory() as scratch:
        crate = shutil.copytree(_download(), Path(scratch, NAME))
        shutil.copyfile(Path(__file__).with_name("builder_main.rs"), crate / "src/main.rs")
        _drop_git(crate / "src/pyproject/ops_identifier.rs")
        output_of("cargo", "remove", *_UNUSED, cwd=crate)  # The others keep their locked versions.
        # It only fills in templates, so an unoptimized build will do.
        options = ["--locked", "--debug", "--config", "profile.dev.debug=false"]
        output_of("cargo", "install", "--path", crate, *options, "--root", folder)


def _download() -> Path:
    output_of("cargo", "info", f"{NAME}@{VERSION}")  # It unpacks the crate to read its manifest.
    home = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo")
    return next(home.glob(f"registry/src/*/{NAME}-{VERSION}"))


def _drop_git(source: Path) -> None:
    """Git names a build only if no id is given, and we always give one."""
    text = source.read_text().replace("use git2::Repository;", "")
    source.write_text(re.sub(r"(?s)(fn git_identifier.*?\{).*?\n\}", r"\1 unreachable!() }", text))
