"""Runs the checks and benchmarks on this machine, and writes a report to paste into an issue."""

from __future__ import annotations

import argparse
import getpass
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from . import tables
from .results import Run
from .runner import BenchmarkError, Runner, select
from .settings import Settings

_ROOT = Path(__file__).parent.parent
_MOST_FAILURES = 10
# A decode and a prefill row of each family. They need under 8 GiB of GPU memory.
_ROWS = {
    "cuda": [
        *("prefill-4k", "prefill-d64", "packed-16k", "decode-32k"),
        *("matmul/14336x4096", "q4_0", "experts/qwen3", "experts-mxfp4"),
    ],
    "cpu": ["attention", "matmul/14336x4096", "q4_0/*/m1", "experts-mxfp4/gpt-oss"],
}
_ADAMW_HOST_BYTES = 12 * 2**30
# The GPU memory that each needs, in GiB, with the read limit's buffers.
_GENERATE_ROWS = {
    "generate/gpt-oss-20b/b1": 19,
    "generate/gpt-oss-20b/sampled": 19,
    "generate/qwen3-30b-a3b/b1": 22,
}


def anonymous(text: str) -> str:
    """A message without its folders, or the names of this host and its user."""
    for folder in sorted({str(_ROOT), sys.prefix, str(Path.home())} - {"/"}, key=len, reverse=True):
        text = re.sub(re.escape(folder) + r"(?![\w.-])", "/...", text)  # These may hold spaces.
    text = re.sub(r"(?<![\w.])/(?:[^\s/'\"]+/)+", ".../", text)
    host = socket.gethostname()
    names = [(host, "HOST"), (host.partition(".")[0], "HOST"), (_user_name(), "USER")]
    for name, stand_in in names:
        if name:
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", stand_in, text)
    return text


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may have no name for its user.
        return ""


def summarize_checks(junit: Path, exit_code: int) -> list[str]:
    try:
        cases = [case for case in ElementTree.parse(junit).iter("testcase") if case.get("name")]
    except (OSError, ElementTree.ParseError):
        return [f"pytest stopped with exit code {exit_code} and left no results."]
    failures = [
        (case.get("name", ""), fault.get("message", ""))
        for case in cases
        if (fault := next((child for child in case if child.tag in ("failure", "error")), None)) is not None
    ]
    skipped = sum(case.find("skipped") is not None for case in cases)
    lines = [f"{len(cases) - len(failures) - skipped} passed, {len(failures)} failed, {skipped} skipped."]
    if exit_code and not failures:
        lines.append(f"pytest stopped with exit code {exit_code}.")
    for name, message in failures[:_MOST_FAILURES]:
        first_line = anonymous(message.partition("\n")[0])[:200].replace("`", "'")
        lines.append(f"- `{anonymous(name)}`: `{first_line}`")
    if len(failures) > _MOST_FAILURES:
        lines.append(f"- and {len(failures) - _MOST_FAILURES} more")
    return lines


def _run_checks(arguments: list[str]) -> tuple[list[str], bool]:
    with tempfile.TemporaryDirectory() as folder:
        junit = Path(folder) / "checks.xml"
        command = [sys.executable, "-m", "pytest", "-q", f"--junitxml={junit}", *arguments]
        exit_code = subprocess.run(command, cwd=_ROOT, check=False).returncode
        return summarize_checks(junit, exit_code), exit_code == 0


def default_rows(machine: dict[str, Any]) -> list[str]:
    """Those that the machine has room for."""
    has_room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >= _ADAMW_HOST_BYTES
    gpu_gib = machine["gpu"]["GiB"] if machine["gpu"] else 0
    models = [row for row, needed in _GENERATE_ROWS.items() if needed <= gpu_gib]
    return _ROWS[machine["device"]] + ["adamw"] * has_room + models


def _run_benchmarks(device: str | None, filters: list[str] | None) -> tuple[str, bool]:
    try:
        # Stock transformers would need 42 GB or more, and minutes.
        with Runner(device, Settings(stock_attentions=())) as runner:
            run = Run(runner.machine)
            for result in runner.fill(run, select(runner.rows, filters or default_rows(run.machine))):
                print(tables.text(result), flush=True)
    except BenchmarkError as error:
        return f"They did not run: `{anonymous(str(error))}`", False
    for result in run.results:
        result.limit_problem = result.limit_problem and anonymous(result.limit_problem)
        result.kernels_problem = result.kernels_problem and anonymous(result.kernels_problem)
        for timing in (result.ours, *result.peers):
            timing.problem = timing.problem and anonymous(timing.problem)
    return tables.markdown(run), not run.failed


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=_ROOT, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("report.md"), help="default: %(default)s")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="to time (default: the GPU, if there is one)"
    )
    parser.add_argument("--tests", nargs="+", default=[], metavar="PATH", help="run only these tests")
    parser.add_argument("--rows", nargs="+", metavar="FILTER", help="time only these rows")
    options = parser.parse_args()
    if not os.access(options.output.parent, os.W_OK) or options.output.is_dir():
        parser.error(f"cannot write {options.output}")

    checks, checks_passed = _run_checks(options.tests)
    benchmarks, benchmarks_passed = _run_benchmarks(options.device, options.rows)
    heading = "### Checks" + (" (a selection)" if options.tests else "")
    lines = [
        f"## Lanewise at commit {_commit()}",
        "",
        heading,
        "",
        *checks,
        "",
        "### Benchmarks",
        "",
        benchmarks,
    ]
    options.output.write_text("\n".join(lines) + "\n")
    print(f"\nWrote {options.output}. Nothing was sent anywhere: read it, then paste it into an issue.")
    return int(not (checks_passed and benchmarks_passed))


if __name__ == "__main__":
    sys.exit(main())
