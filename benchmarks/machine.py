"""Facts about the machine. None of them identifies it or its owner."""

from __future__ import annotations

import datetime
import functools
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

_PACKAGES = ("torch", "triton", "kernels", "transformers", "humming-kernels", "fla-core")


@functools.cache
def cache_bytes(device: torch.device) -> int:
    """The largest cache that the system reports."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).L2_cache_size
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(size.read_text().strip().rstrip("K")) * 1024 for size in sizes), default=0)


def _cpu_name() -> str:
    found = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def _gpu(device: torch.device) -> dict[str, Any]:
    gpu = torch.cuda.get_device_properties(device)
    return {
        "name": gpu.name,
        "arch": gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}",
        "processors": gpu.multi_processor_count,
        "GiB": round(gpu.total_memory / 2**30),
    }


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def describe(lanewise: ModuleType, device: torch.device) -> dict[str, Any]:
    return {
        "date": datetime.date.today().isoformat(),
        "device": device.type,
        "gpu": _gpu(device) if device.type == "cuda" else None,
        "cpu": {
            "name": _cpu_name(),
            "threads": torch.get_num_threads(),
            "load": round(os.getloadavg()[0], 1),
        },
        "versions": {
            "python": platform.python_version(),
            **{package: _version(package) for package in _PACKAGES},
            "cuda": torch.version.cuda,
            "hip": torch.version.hip,
        },
        "lanewise": lanewise.describe(),
    }
