"""Runs commands through Ninja, which skips those whose outputs are up to date."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tools.errors import ToolError


@dataclass(frozen=True)
class Step:
    """Paths are relative to the project's root."""

    description: str
    command: str
    output: Path
    inputs: Sequence[Path] = ()
    depfile: Path | None = None


def shell(*words: str | Path) -> str:
    return shlex.join(map(str, words))


def run(steps: Sequence[Step], *, root: Path, work: Path, jobs: int | None, env: Mapping[str, str]) -> None:
    # Depfiles stay on disk, not in Ninja's own database, which forgets the outputs of other variants.
    lines = [f"builddir = {_path(work)}", "rule run", "  command = $line"]
    for step in steps:
        lines.append(f"build {_path(step.output)}: run {' '.join(map(_path, step.inputs))}")
        lines.append(f"  line = {_text(step.command)}")
        lines.append(f"  description = {_text(step.description)}")
        if step.depfile:
            lines.append(f"  depfile = {_text(str(step.depfile))}")
    (root / work / "build.ninja").write_text("\n".join(lines) + "\n")

    jobs = jobs or len(os.sched_getaffinity(0))
    command = [_find_ninja(), "-f", str(work / "build.ninja"), f"-j{jobs}"]
    # Progress goes to standard error (descriptor 2), which leaves standard output for results.
    if subprocess.run(command, cwd=root, env=env, stdout=2, check=False).returncode != 0:
        raise ToolError("the build failed; the compiler's messages are above")


def _find_ninja() -> str:
    if program := shutil.which("ninja", path=Path(sys.executable).parent) or shutil.which("ninja"):
        return program
    raise ToolError("no ninja: pip install ninja")


def _text(text: str) -> str:
    return text.replace("$", "$$")


def _path(path: Path) -> str:
    return _text(str(path)).replace(" ", "$ ").replace(":", "$:")
