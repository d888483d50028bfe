"""Failures that the user can act on, and how a command reports them."""

import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path


class ToolError(Exception):
    """Says what went wrong and what to do about it. Commands print it without a traceback."""


def run_command(main: Callable[[], None]) -> None:
    try:
        main()
    except ToolError as error:
        sys.exit(f"error: {error}")


def output_of(*command: str | Path, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    """Runs a program quietly. What it printed is returned, or becomes the error if it fails."""
    words = [str(word) for word in command]
    try:
        result = subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    except OSError as error:
        raise ToolError(f"cannot run {words[0]}: {error.strerror}") from error
    if result.returncode != 0:
        raise ToolError(f"{shlex.join(words)} failed:\n{result.stdout}{result.stderr}")
    return result.stdout
