"""The release's libraries pass the quick op tests on Arm, and on x86-64 processors with narrower vectors."""

import pytest

from tests.packaging import shell
from tests.qemu import machines
from tools import build, target

pytestmark = pytest.mark.qemu

ADAM = "tests/optim/test_step.py"
# No instruction set affects a task's length, and the long ones would take half of the guest's time.
QUICK = "kernels_ci or test_follows_float64 or (do_not_depend_on_the_isa_or_threads and short_tasks)"
EVERY_OP = ["tests/ops", ADAM, "-k", QUICK]


def run_tests(python, folder, selection):
    """Returns what the guest printed. Any failure there fails here."""
    # No plugins: imports are most of the guest's time.
    env = {"LANEWISE_BUILD": folder, "LANEWISE_CPU_ISA": None, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
    options = ["-q", "-p", "no:cacheprovider"]
    output = shell.run(
        *python, "-m", "tests.qemu.guest", *options, *selection, env=env | {"CUDA_VISIBLE_DEVICES": -1}
    )
    summary = output.splitlines()[-1]
    print(summary)
    assert " passed" in summary and "skipped" not in summary
    return output


def portable(backend, machine, out):
    return build.build(target.select(backend, machine=machine, portable=True), out)


def test_arm_with_neon_and_without(tmp_path):
    output = run_tests(machines.arm_python("neoverse-n1"), portable("cpu", "aarch64", tmp_path), EVERY_OP)
    assert "cpu-aarch64-linux chose neon from neon scalar." in output


def test_thors_variant_loads_and_runs_its_cpu_kernels(tmp_path):
    selection = ["tests/ops/test_mxfp4_matmul.py", "-k", "kernels_ci and not cpu_scalar"]
    output = run_tests(machines.arm_python("neoverse-n1"), portable("cuda", "aarch64", tmp_path), selection)
    assert "cu130-aarch64-linux chose neon from neon scalar." in output


def test_x86_without_avx(tmp_path):
    output = run_tests(machines.x86_python("Nehalem"), portable("cpu", "x86_64", tmp_path), EVERY_OP)
    assert "chose scalar from scalar." in output


def test_x86_with_avx2_alone(tmp_path):
    selection = ["tests/ops", ADAM, "-k", f"({QUICK}) and not cpu_scalar"]
    output = run_tests(machines.x86_python("Haswell"), portable("cpu", "x86_64", tmp_path), selection)
    assert "chose avx2 from avx2 scalar." in output
