"""The CPU kernels and the binding are clean under ASan and UBSan."""

import pytest

from tests.packaging import shell
from tools import build, plan, target

pytestmark = pytest.mark.sanitized

FLAGS = "-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
OPTIMIZER = ["tests/optim/test_step.py", "tests/optim/test_plan.py", "tests/optim/test_chunks.py"]
TESTS = ["tests/properties", "tests/ops", *OPTIMIZER]
# These spend their time in torch's compiler or other libraries, or ask for gigabytes that ASan must shadow.
LEFT_OUT = (
    "compile or other_libraries or modules or quantize_model or trainer or out_of_memory"
    " or (past_32 and not (layout and scalar))"  # A few stay, to check such offsets too.
)
# The tensor claims one more block than its allocation has.
OVERRUN = """
import ctypes, torch
from tools import local
memory = torch.zeros(64)
claimed = torch.frombuffer((ctypes.c_float * 96).from_address(memory.data_ptr()), dtype=torch.float32)
local.load().mxfp4_quantize(claimed.view(1, 96))
"""


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sanitized")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", "g++")
        patch.setenv("CXXFLAGS", FLAGS)
        # The binding has no hot loop, and compiles in half the time unoptimized.
        build.build(target.select("cpu"), folder, extras=plan.Extras(binding_flags=["-O0"]))
    # ASan must load first, and finds the C++ runtime's throw only if that is loaded with it.
    runtimes = [
        shell.run("g++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "LANEWISE_BUILD": folder,
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",  # Python frees little at exit.
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "CUDA_VISIBLE_DEVICES": -1,
    }


def test_an_overrun_is_seen(sanitized):
    assert "heap-buffer-overflow" in shell.python("-c", OVERRUN, env=sanitized, fails=True)


def test_the_ops_are_clean(sanitized):
    # Only Python's output is captured, since a report ends the process.
    options = ["--capture=sys", "-p", "tests.packaging.pairings", "-k", f"not ({LEFT_OUT})"]
    print(shell.passing_tests(*options, *TESTS, env=sanitized))
