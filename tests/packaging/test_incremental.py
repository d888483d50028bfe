"""A rebuild compiles what an edit reaches, and no more."""

import re

import pytest

from tests.packaging import shell
from tools import variant

pytestmark = pytest.mark.packaging

NAMES_THE_BUILD = "torch-ext/binding/library.cpp"


@pytest.fixture
def checkout(built_here, tmp_path):
    folder = shell.copy_with_objects(tmp_path / "a checkout")
    assert rebuild(folder) == set()
    return folder


def rebuild(checkout, *arguments, env=None):
    output = shell.tool("build", *(arguments or ["cpu"]), cwd=checkout, env=env)
    return set(re.findall(r"^\[\d+/\d+\] \S+ (\S+\.(?:cpp|cu))$", output, re.MULTILINE))


def metadata(checkout):
    return variant.read_metadata(next(checkout.glob("build/*-cpu-*")))


def append(path, text):
    path.write_text(path.read_text() + text)


def test_a_python_edit_gets_a_new_id_for_one_compile(checkout):
    before = metadata(checkout)
    append(checkout / "torch-ext/lanewise/__init__.py", "# edited\n")
    assert rebuild(checkout) == {NAMES_THE_BUILD}
    assert metadata(checkout)["id"] != before["id"]
    assert len(list(checkout.glob("build/*/*.so"))) == 1


def test_a_header_edit_compiles_only_what_includes_it(checkout):
    append(checkout / "kernels-src/adam/params.h", "// edited\n")
    compiled = rebuild(checkout)
    assert {"kernels-src/adam/cpu/step.cpp", "torch-ext/ops/adam.cpp"} <= compiled
    assert "kernels-src/attention/dense/cpu/attention.cpp" not in compiled


def test_a_failed_build_keeps_the_last_variant(checkout):
    before = metadata(checkout)
    source = checkout / "kernels-src/arch/cpu/isa.cpp"
    append(source, "namespace lanewise { int absent(); int present = absent(); }\n")
    assert "lanewise::absent()" in shell.tool("build", "cpu", cwd=checkout, fails=True)
    append(source, "#error planted\n")
    assert "planted" in shell.tool("build", "cpu", cwd=checkout, fails=True)
    assert metadata(checkout) == before
    assert variant.digests(next(checkout.glob("build/*"))) == before["digest"]["files"]


def test_flags_from_the_environment_compile_afresh_and_keep_the_old_objects(checkout):
    for source in [*checkout.glob("kernels-src/**/*.c*"), *checkout.glob("torch-ext/*/*.cpp")]:
        source.unlink()  # What they hold does not matter here, so one small one will do.
    units = ["kernels-src/small.cu"]
    (checkout / units[0]).write_text("__global__ static void kernel() {}\n")
    shell.tool("sources", cwd=checkout)

    def gpu_units(**env):
        return {name for name in rebuild(checkout, "--arch", "sm_110", env=env) if name.endswith(".cu")}

    assert gpu_units() == set(units)
    assert gpu_units(NVCC_APPEND_FLAGS="-DEXPERIMENT") == set(units)
    assert gpu_units() == set()
