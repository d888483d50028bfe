"""Runs commands the way a user would, each in a new process."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tools import toolchains

ROOT = Path(__file__).parents[2]

# Needs `lanewise` and `torch`. Small integers and MXFP4's own values make the product exact.
USE_AN_OP = """
weight = torch.tensor([0.5, -1.5, 6.0, 3.0]).repeat(3, 16) * torch.tensor([[1.0], [-2.0], [4.0]])
x = (torch.arange(128.0).reshape(2, 64) * 7) % 11 - 5
assert torch.equal(lanewise.mxfp4_matmul(x, lanewise.mxfp4_quantize(weight)), x @ weight.T)
"""


def run(*command, cwd=ROOT, env=None, fails=False):
    """Returns all that was printed. `env` adds to this process's variables, and None removes one."""
    variables = os.environ | {"LANEWISE_BUILD": None, "LOCAL_KERNELS": None} | (env or {})
    result = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env={name: str(value) for name, value in variables.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert (result.returncode != 0) == fails, result.stdout[-8000:]
    return result.stdout


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def tool(name, *arguments, fails=False, **options):
    output = python("-m", f"tools.{name}", *arguments, fails=fails, **options)
    assert not fails or "Traceback" not in output, output
    return output


def quick_tests(condition=""):
    """Arguments for pytest: each op and the optimizer, at small sizes."""
    plugins = ["-p", "tests.packaging.quick", "-p", "tests.packaging.pairings"]
    # No build or instruction set affects a task's length, and the long ones would take half of the time.
    return [*plugins, "tests/ops", "tests/optim/test_step.py", "-k", f"not long_tasks {condition}"]


def passing_tests(*arguments, env):
    """Returns pytest's summary, after which a library may still print as it exits."""
    output = python("-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments, env=env)
    summary = re.search(r"^\d+ passed.*", output, re.MULTILINE)
    assert summary, output[-8000:]
    return summary[0]


def copy_sources(destination):
    """The working tree's files, uncommitted edits included, with the times that Ninja goes by."""
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).is_file():
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, destination / name)
    return destination


def copy_with_objects(destination):
    """A checkout that has already been built, so a test pays only for what it changes."""
    with toolchains.locked(ROOT / ".build/lock"):
        for name in ("objects", "stubs", "linked"):
            shutil.copytree(ROOT / ".build" / name, destination / ".build" / name)
        shutil.copy2(ROOT / ".build/.ninja_log", destination / ".build")
    return copy_sources(destination)


def edit(path, old, new):
    text = path.read_text()
    assert old in text, f"{path} no longer has {old!r}"
    path.write_text(text.replace(old, new, 1))
