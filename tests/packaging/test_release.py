"""The release set passes its checks, and each check catches the fault that it is there for."""

import re
import shutil

import pytest

from tests.packaging import shell
from tests.packaging.test_owners import RADEONS
from tools import builder_crate, compilers, config, elf, fatbin, plan, target, toolchains, variant

pytestmark = pytest.mark.packaging


def refusal(draft):
    return shell.tool("release", "--check-only", "--out", draft.folder, fails=True)


def test_the_set_has_every_variant_and_architecture(release):
    archs = {
        folder.name.removeprefix("torch-stable-abi210-"): variant.read_metadata(folder)["backend"].get(
            "archs"
        )
        for folder in release.glob("build/*")
    }
    assert archs == {
        "cpu-x86_64-linux": None,
        "cpu-aarch64-linux": None,
        "cu130-x86_64-linux": ["8.0+PTX", "9.0a"],
        "cu130-aarch64-linux": ["11.0", "8.0+PTX"],
        "rocm70-x86_64-linux": RADEONS,
        "rocm100-x86_64-linux": RADEONS,
    }
    assert shell.tool("release", "--check-only", "--out", release).count("passed") == 6
    assert shell.run("sha256sum", "--check", "SHA256SUMS", cwd=release).count(".so: OK") == 6


def test_both_rocm_variants_name_hip_7(release):
    libraries = release.glob("build/*-rocm*/*.so")
    assert ["libamdhip64.so.7" in elf.dynamic_entries(path, "NEEDED") for path in libraries] == [True, True]


def test_kernel_builder_accepts_the_set(release):
    output = shell.run(builder_crate.program(), "check-abi", "--torch-stable-abi", "2.10", release)
    assert output.count("No compatibility issues found") == 6


def test_the_cuda_variant_loads_and_runs_its_cpu_kernels(release):
    load = "import torch, tools.local\nlanewise = tools.local.load('cuda')"
    shell.python("-c", load + shell.USE_AN_OP, env={"LANEWISE_BUILD": release})


def test_a_changed_an_added_and_a_missing_file(draft):
    bad = draft()
    bad.library.write_bytes(bad.library.read_bytes() + b"\0")
    (bad.variant / "added.py").touch()
    (bad.variant / "_ops.py").unlink()
    output = refusal(bad)
    assert f"{bad.library.name} differs from SHA256SUMS" in output
    assert "added.py is not in SHA256SUMS" in output and "_ops.py is in SHA256SUMS, but missing" in output
    assert output.count("does not match the digest") == 3


@pytest.mark.parametrize(
    ("compute", "backend", "expected"),
    [
        ("cu130-aarch64", {"type": "cuda", "archs": ["11.0", "12.0"]}, "lists 12.0, but"),
        ("cu130-aarch64", {"type": "cuda", "archs": ["11.0+PTX"]}, "lists 11.0+PTX, but"),
        ("cu130-x86_64", {"type": "cuda", "archs": ["9.0a"]}, "code for 8.0, which"),
        ("rocm70-x86_64", {"type": "rocm", "archs": [*RADEONS, "gfx1201"]}, "lists gfx1201, but"),
        (
            "rocm100-x86_64",
            {"type": "rocm", "archs": ["gfx1100", "gfx1151"]},
            "code for gfx11-generic, which",
        ),
        ("rocm70-x86_64", {"type": "rocm"}, "lists no architecture"),
        ("cpu-x86_64", {"type": "cuda"}, "metadata.json is for cuda"),
    ],
)
def test_metadata_that_misdescribes_the_library(draft, compute, backend, expected):
    bad = draft(compute)
    bad.seal(backend=backend)
    assert expected in refusal(bad)


def test_a_library_for_the_other_machine(draft):
    bad = draft()
    shutil.copyfile(draft("cpu-aarch64").library, bad.library)
    bad.seal()
    assert "the library is for aarch64" in refusal(bad)


def test_a_library_that_breaks_every_abi_rule(draft, tmp_path):
    source = tmp_path / "bad.cpp"
    source.write_text("""
        #include <pthread.h>
        #include <string>
        extern "C" void PyFrame_GetBack(), torch_from_blob();
        namespace at { int get_num_threads(); }
        std::string use() {
          PyFrame_GetBack(), torch_from_blob(), pthread_join({}, nullptr);
          return std::string(at::get_num_threads(), ' ');
        }
    """)
    bad = draft()
    shell.run("g++", "-shared", "-fPIC", "-Wl,-rpath,/somewhere", source, "-o", bad.library)
    bad.seal()
    output = refusal(bad)
    assert "pthread_join needs GLIBC 2.34" in output
    assert "PyFrame_GetBack is not in Python 3.9's stable ABI" in output
    assert "at::get_num_threads() is not in torch's stable ABI" in output
    assert "needs torch 2.11" in output
    assert "rpath /somewhere" in output and "needs libstdc++.so.6" in output and "must export" in output


def test_a_stripped_library(draft):
    bad = draft()
    shell.run("strip", bad.library)
    bad.seal()
    assert "stripped" in refusal(bad)


def test_python_that_the_hub_does_not_allow(draft):
    bad = draft()
    (bad.variant / "new.py").write_text("match 1:\n    case 1: pass\n")
    (bad.variant / "absolute.py").write_text("from lanewise import describe\n")
    (bad.variant / "late.py").write_text(
        "from .early import x\ndef register():\n    import transformers\n    from . import deferred, early\n"
    )
    for name in ("deferred.py", "early.py"):
        (bad.variant / name).write_text("import transformers\n")
    bad.seal()
    output = refusal(bad)
    assert "new.py is not Python 3.9" in output and "absolute.py imports lanewise" in output
    assert "early.py imports transformers" in output
    assert "late.py" not in output and "deferred.py" not in output


def test_a_spill_on_thor_is_seen(tmp_path):
    source = tmp_path / "sums.cu"
    source.write_text("""
        template <int kValues> __device__ void sum(volatile float* data) {
          float values[kValues];
          for (int i = 0; i < kValues; ++i) values[i] = data[i];
          for (int i = 0; i < kValues; ++i) data[i] = values[kValues - 1 - i];
        }
        extern "C" __global__ void fits(float* data) { sum<8>(data); }
        extern "C" __global__ void __maxnreg__(24) overflows(float* data) { sum<32>(data); }
    """)
    host = toolchains.manylinux_compiler("aarch64")
    flags = ["-ccbin", host, "-arch=sm_110", "-Xptxas=-v", "-cubin"]
    log = shell.run(compilers.find_nvcc((13, 0)), *flags, source, cwd=tmp_path)
    assert [re.match(r"\w+", line)[0] for line in fatbin.spills(log, "sm_110")] == ["overflows"]
    assert not fatbin.spills(log, "sm_80")


def test_a_copy_that_lost_its_cache_policy_is_seen(release):
    objects = plan.make(config.load(), target.select("cuda", portable=True), plan.Extras()).gpu_objects
    code = fatbin.hopper_code(shell.ROOT / next(path for path in objects if path.name == "sparse.cu.o"))
    assert not fatbin.lost_cache_policies(code)
    planted = re.sub(r"(LDGSTS.*)desc\[UR\d+\]", r"\1desc[UR1]", code, count=1)
    assert len(fatbin.lost_cache_policies(planted)) == 1
