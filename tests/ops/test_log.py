"""LANEWISE_LOG=1 names what each call chose. It is read once, so each test starts a process."""

import os
import re
import subprocess
import sys

import pytest
import torch

from tools.config import ROOT

CALLS = """
import torch
{setup}
with place:
    weight = lanewise.mxfp4_quantize(torch.zeros(64, 256, dtype=torch.bfloat16, device=device))
    for rows in (1, 9):
        lanewise.mxfp4_matmul(torch.zeros(rows, 256, dtype=torch.bfloat16, device=device), weight)
    k = torch.zeros(1, 40, 1, 64, dtype=torch.float16, device=device)
    for q in (k[:, :1], k):
        lanewise.flash_attn_func(q, k, k)
{report}
"""
NATIVE = "from tools import local; lanewise, device, place = local.load(), '{}', torch.no_grad()"
EMULATED = """
from tests.rdna3 import emulator
lanewise, device, place, counting = emulator.load(), "cpu", emulator.card("gfx1151"), emulator.counting()
launches = counting.__enter__()
"""
LAUNCHED = """
counting.__exit__(None, None, None)
for launch in launches:
    print(launch.blocks, launch.threads, launch.dynamic_lds)
"""
GPU_KERNELS = [
    ("mxfp4_quantize", "mxfp4::quantize_words"),
    ("mxfp4_matmul", "linear_gpu::linear_gemv<BF16, Mxfp4>"),
    ("flash_attn_func", "attention::attention_tile<F16, 64, (attention::Kernel)0>"),
]


def run(setup, report="", **variables):
    """The logged lines, and standard output."""
    environment = {name: value for name, value in os.environ.items() if name != "LANEWISE_LOG"} | variables
    command = [sys.executable, "-c", CALLS.format(setup=setup, report=report)]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return re.findall("^lanewise: (.*)", result.stderr, re.MULTILINE), result.stdout


def gpu_launches(lines):
    launches = [
        re.fullmatch(r"(\w+): (.+) grid=(\d+) block=(\d+) shared=(\d+)( cluster=\d+)?", x) for x in lines
    ]
    assert all(launches), lines
    assert set(GPU_KERNELS) <= {launch.group(1, 2) for launch in launches}
    assert any("linear_gemm" in launch[2] for launch in launches)
    return launches


def test_nothing_is_logged_by_default():
    assert run(NATIVE.format("cpu")) == ([], "")


def test_the_cpu_logs_its_instruction_set_and_kernels():
    lines, _ = run(NATIVE.format("cpu"), LANEWISE_LOG="1", LANEWISE_CPU_ISA="scalar", OMP_NUM_THREADS="1")
    cpu = "cpu isa=scalar threads=1"
    assert lines == [
        f"mxfp4_quantize: {cpu}",
        f"mxfp4_matmul: {cpu}",
        "mxfp4_matmul: tiles gemv=1 gemm=0",
        f"mxfp4_matmul: {cpu}",
        "mxfp4_matmul: tiles gemv=0 gemm=1",
        f"flash_attn_func: {cpu}",
        "flash_attn_func: tasks decode=1 prefill=0 merge=0",
        f"flash_attn_func: {cpu}",
        "flash_attn_func: tasks decode=0 prefill=1 merge=0",
    ]


@pytest.mark.emulated
def test_every_launch_on_gfx1151_is_logged_as_the_interpreter_saw_it():
    lines, launched = run(EMULATED, LAUNCHED, LANEWISE_LOG="1")
    assert [" ".join(launch.group(3, 4, 5)) for launch in gpu_launches(lines)] == launched.splitlines()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_logs_its_launches():
    gpu_launches(run(NATIVE.format("cuda"), LANEWISE_LOG="1")[0])
