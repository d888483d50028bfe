"""llama.cpp's own programs, from the PATH, on GGUF files."""

from __future__ import annotations

import json
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch


def find(program: str) -> str:
    if not (path := shutil.which(program)):
        raise RuntimeError(f"{program} is not on the PATH")
    return path


def run(program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(
        [find(program), *map(str, arguments)], capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode:
        raise RuntimeError(f"{program} failed: {done.stderr.strip()[-300:]}")
    return done


def bench_seconds(file: Path, context: int, steps: int, device: torch.device) -> tuple[float, float]:
    """For a prefill of `context` tokens, and for one of the `steps` that follow it. Neither samples."""
    layers = 999 if device.type == "cuda" else 0
    settings = (
        "-m",
        file,
        "-fa",
        1,
        "-ub",
        2048,
        "-ngl",
        layers,
        "-t",
        torch.get_num_threads(),
        "-o",
        "json",
    )

    def seconds(*test: object) -> float:
        (result,) = json.loads(run("llama-bench", *settings, *test).stdout)
        if layers and not result["gpu_info"]:
            raise RuntimeError("this llama-bench has no GPU")
        return min(result["samples_ns"]) / 1e9

    return seconds("-p", context, "-n", 0), seconds("-p", 0, "-n", steps, "-d", context) / steps


def tokens(file: Path, text: Path) -> Any:
    return json.loads(
        run("llama-tokenize", "-m", file, "-f", text, "--ids", "--no-escape", "--log-disable").stdout
    )


def perplexity(file: Path, text: Path, window: int, windows: int) -> float:
    settings = ("-c", window, "-b", window, "--chunks", windows, "-t", torch.get_num_threads(), "--no-warmup")
    done = run("llama-perplexity", "-m", file, "-f", text, "--no-escape", *settings)
    found = re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)
    if not found:
        raise RuntimeError(f"llama-perplexity gave no figure: {done.stderr.strip()[-300:]}")
    return float(found[1])
