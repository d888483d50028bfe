"""Starts the ranks of a distributed test."""

import os
import subprocess
import sys
from pathlib import Path


def run_ranks(module, folder, **variables):
    """Runs `python -m module RANK FOLDER` for each of the module's WORLD ranks, over loopback."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **variables}
    environment["LANEWISE_COLLECT_AT_EXIT"] = "1"  # How a rank ends is under test, so CI takes no shortcut.
    root = Path(__file__).parents[2]
    command = [sys.executable, "-m", ".".join(Path(module.__file__).relative_to(root).with_suffix("").parts)]
    processes = [
        subprocess.Popen([*command, str(rank), folder], cwd=root, env=environment)
        for rank in range(module.WORLD)
    ]
    try:
        assert [process.wait(600) for process in processes] == [0] * module.WORLD
    finally:
        for process in processes:
            process.kill()
