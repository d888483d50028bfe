"""A copy of the sources gets faults in its kernels, and each op's own tests must notice.

The faults share one build, so no test file here may reach the fault of another on the same device.
"""

import os
import re
import shutil
from typing import NamedTuple

import pytest

from tests.packaging import shell
from tests.rdna3 import build as emulator_build
from tools import toolchains


class Fault(NamedTuple):
    source: str
    old: str
    new: str
    tests: str
    only_in: str | None = None  # Of the sources that include a header, the one to compile again.


# fmt: off
ON_THE_CPU = {
    "mask_off_by_one": Fault(
        "attention/common/cpu/tiles.h", "- params->window_left;", "- params->window_left - 1;",
        "ops/test_attention.py"),
    "dropped_scale_in_a_gradient": Fault(
        "moe/cpu/router.h", "through_divisor) * params_.scale", "through_divisor)",
        "ops/test_moe_route.py"),
    "dropout_left_out_of_a_gradient": Fault(
        "attention/dense/cpu/backward_simd.h", "if (walk.dropout) block.drop(workspace.grad_scores);", "",
        "ops/test_attention_dropout.py"),
    "dropped_clipping": Fault(
        "adam/cpu/step_simd.h", "at, end) * s.grad_scale", "at, end)",
        "optim/test_step.py"),
    "last_index_left_out": Fault(
        "attention/sparse/cpu/sparse_simd.h", "entry); row >= 0)", "entry); row >= 0 && entry != 639)",
        "ops/test_sparse_attention.py"),
}
ON_A_GPU = {
    "mask_off_by_one": Fault(
        "attention/common/gpu/schedule.cuh", "within(position + after + 1)", "within(position + after + 2)",
        "ops/test_attention.py", only_in="attention/dense/gpu/forward.cu"),
    "alibi_from_the_top_left": Fault(
        "attention/common/gpu/alibi.cuh", "row.token + work.diagonal()", "row.token",
        "ops/test_attention_alibi.py", only_in="attention/dense/gpu/forward.cu"),
    "dropped_scale": Fault(
        "select/gpu/indexer.cuh", "(0.5f * params.scale)", "0.5f",
        "ops/test_indexer.py"),
    "dropped_scale_in_a_gradient": Fault(
        "moe/gpu/route.cu", "grad_score * params.scale", "grad_score",
        "ops/test_moe_route.py"),
    "no_barrier_before_sums_are_overwritten": Fault(
        "linear/gpu/gemv.cuh", "size_k, fusion);\n      sync_block();", "size_k, fusion);",
        "ops/test_mxfp4_matmul.py", only_in="linear/gpu/gemv.cu"),
    "router_counter_not_reset": Fault(
        "decoder/gpu/router.cu", ".counter = 0;", ".counter = 1;",
        "ops/test_decoder_experts.py"),
    "no_barrier_before_bins_are_read": Fault(
        "select/gpu/topk.cu", "own_bins() = starts;\n    sync_block();", "own_bins() = starts;",
        "ops/test_topk.py"),
    "no_barrier_before_rivals_are_counted": Fault(
        "loss/cross_entropy.cu", "margin, state);\n  sync_block();", "margin, state);",
        "ops/test_vocab_ce_loss.py"),
    "dropped_zero_point": Fault(
        "formats/planar.cuh", "j % 4, factors_.zero)", "j % 4, 0.0f)",
        "ops/test_formats.py", only_in="quant/planar.cu"),
    "no_barrier_before_a_triangle_is_solved": Fault(
        "delta_rule/gpu/prepare.cu", "keys, gram);\n  sync_block();", "keys, gram);",
        "ops/test_delta_rule.py"),
    "no_barrier_before_a_place_is_taken": Fault(
        "moe/gpu/weight_gradient.cu", "place + count;\n    sync_block();", "place + count;",
        "ops/test_expert_weight_gradients.py::test_expert_matmul_matches_float64_and_repeats"),
    "no_barrier_before_results_are_combined": Fault(
        "select/gpu/sample.cu", "[warp_id()] = value;\n    sync_block();", "[warp_id()] = value;",
        "ops/test_sample.py"),
    "norm_of_the_wrong_row": Fault(
        "decoder/gpu/post_norm.cu", "normalized(1, y, y_weight)", "normalized(0, y, y_weight)",
        "ops/test_decoder_gemma.py::test_post_norm"),
}
# fmt: on
FAULTS = [*ON_THE_CPU.values(), *ON_A_GPU.values()]


def test_each_fault_still_has_one_place_to_go():
    places = [(shell.ROOT / "kernels-src" / fault.source).read_text().count(fault.old) for fault in FAULTS]
    assert places == [1] * len(FAULTS)


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("broken")
    shell.tool("build", "cpu", "rocm", "--out", folder / "unbroken")
    shell.copy_with_objects(folder)
    interpreter = emulator_build.stand_in().parent
    with toolchains.locked(interpreter / "lock"):
        copy = folder / interpreter.relative_to(shell.ROOT)
        shutil.copytree(interpreter, copy, ignore=shutil.ignore_patterns("variant"))
    for fault in FAULTS:
        path = folder / "kernels-src" / fault.source
        before = path.stat()
        shell.edit(path, fault.old, fault.new)
        if fault.only_in:  # Ninja goes by the files' times.
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
            (folder / "kernels-src" / fault.only_in).touch()
    shell.tool("build", "cpu", cwd=folder)
    return folder


def assert_caught(folder, fault, *selection):
    output = shell.python(
        *("-m", "pytest", "-qx", "--tb=line", f"tests/{fault.tests}", *selection),
        cwd=folder,
        env={"CUDA_VISIBLE_DEVICES": -1, "COLUMNS": 300},
        fails=True,
    )
    (failure,) = re.findall(r"^FAILED .*", output, re.MULTILINE)
    print(failure)
    assert re.search(" - (AssertionError|assert|RuntimeError: .* on gfx1151: )", failure)


@pytest.mark.planted
@pytest.mark.parametrize("fault", ON_THE_CPU.values(), ids=ON_THE_CPU)
def test_on_the_cpu(broken, fault):
    assert_caught(broken, fault)


@pytest.mark.planted
@pytest.mark.parametrize("fault", ON_A_GPU.values(), ids=ON_A_GPU)
def test_on_an_emulated_gpu(broken, fault):
    assert_caught(broken, fault, "-m", "emulated", "-k", "gfx1151")
