"""The CUDA kernels are clean under compute-sanitizer, on each path."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.packaging import shell
from tools import local

pytestmark = pytest.mark.gpu_sanitized

# The rows of x reach past its allocation.
OVERRUN = """
import torch
from tools import local
class Claimed:
    memory = torch.zeros(64, device="cuda")
    __cuda_array_interface__ = {**memory.__cuda_array_interface__, "shape": (1, 256)}
local.load().mxfp4_quantize(torch.as_tensor(Claimed()))
torch.cuda.synchronize()
"""


def watched(tool, *arguments, fails=False):
    # initcheck must see torch's kernels write. torch's cache would hide where each tensor ends.
    ours = [] if tool == "initcheck" else ["--kernel-name", "kns=lanewise"]
    command = ["compute-sanitizer", "--tool", tool, *ours, "--error-exitcode", 1, sys.executable, *arguments]
    env = {"LANEWISE_BUILD": local.build_folder(), "PYTORCH_NO_CUDA_MEMORY_CACHING": 1}
    return shell.run(*command, env=env, fails=fails)


def test_an_overrun_is_seen(gpu):
    assert "Invalid __global__ read" in watched("memcheck", "-c", OVERRUN, fails=True)


@pytest.mark.parametrize(
    ("tool", "dtype_name"),
    [("memcheck", "bf16"), ("memcheck", "f16"), ("initcheck", "bf16"), ("racecheck", "bf16")],
)
def test_the_ops_are_clean(gpu, tool, dtype_name):
    parts = min(os.cpu_count() // 2 + 1, 6) if tool == "racecheck" else 1  # It does its work on the host.
    with ThreadPoolExecutor(parts) as pool:
        logs = pool.map(
            lambda part: watched(tool, "-m", "tests.faults.gpu_calls", dtype_name, part, parts), range(parts)
        )
    for log in logs:
        assert log.rstrip().endswith(("ERROR SUMMARY: 0 errors", "(0 errors, 0 warnings)")), log
