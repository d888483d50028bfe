"""The rows that have a Hopper-only kernel, again on the path that Thor and RDNA3 run."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from types import ModuleType
from unittest import mock

import torch

from ..workload import Contender, Row, Workload

_PATTERNS = (
    "attention/prefill-*",
    "attention/cross",
    "attention/*-16k",
    "attention/train-*",
    "eight-bit/*",
    "matmul/*/m64",
    "matmul/*/m512",
    "matmul/*/m4096",
    "experts-mxfp4/*/t4096",
    "deepseek/indexer-q512",
    "deepseek/sparse-*",
)

forced = mock.patch.dict(os.environ, LANEWISE_GPU_PATH="portable")


def has_own_kernels(device: torch.device) -> bool:
    on_nvidia = device.type == "cuda" and torch.cuda.is_available() and not torch.version.hip
    return on_nvidia and torch.cuda.get_device_capability(device) == (9, 0)


def _build(row: Row, lanewise: ModuleType, device: torch.device) -> Workload:
    workload = row.build(lanewise, device)
    ours = workload.ours
    assert isinstance(ours, Contender)
    return replace(
        workload, ours=replace(ours, prepare=lambda: [forced(call) for call in forced(ours.prepare)()])
    )


def rows(of: Sequence[Row], device: torch.device) -> list[Row]:
    if not has_own_kernels(device):
        return []
    return [
        Row(row.name.replace("/", "/portable-", 1), partial(_build, row))
        for row in of
        if any(fnmatch(row.name, pattern) for pattern in _PATTERNS)
    ]
