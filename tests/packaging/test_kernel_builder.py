"""The project builds with the real kernel-builder."""

import re
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.packaging import shell
from tools import compilers, config, target


def test_kernels_parses_the_committed_build_toml():
    from kernels._rust import Build

    assert [str(backend) for backend in Build.open(shell.ROOT).general.backends] == ["cpu", "cuda", "rocm"]
    assert config.read_toml(shell.ROOT / "build.toml")["general"]["edition"] == 6


@pytest.mark.packaging
def test_the_flake_pins_the_builder_of_the_kernels_we_test():
    assert f'"github:huggingface/kernels/v{version("kernels")}"' in (shell.ROOT / "flake.nix").read_text()


def build(copy, *arguments):
    return Path(shell.tool("builder", copy, *arguments).splitlines()[-1])


@pytest.mark.packaging
def test_its_cpu_variant_passes_the_quick_tests(tmp_path):
    folder = build(tmp_path, "cpu", "--no-optimize")
    env = {"LANEWISE_BUILD": folder.parent, "CUDA_VISIBLE_DEVICES": -1}
    print(shell.passing_tests(*shell.quick_tests(), env=env))


@pytest.mark.packaging
def test_its_rocm_route_keeps_gfx1151_and_hipifies_to_sources_that_compile(tmp_path):
    """Running its CMake would take a ROCm torch, so this runs the two steps that touch our sources."""
    copy, hipified = tmp_path / "copy", tmp_path / "hipified"
    build(copy, "rocm", "--prepare-only")
    (supported,) = re.findall(r'set\(HIP_SUPPORTED_ARCHS "(.*)"\)', (copy / "CMakeLists.txt").read_text())
    assert {"gfx1100", "gfx1102", "gfx1151"} <= set(supported.split(";"))

    units = config.load().gpu["rocm"].units
    hipified.mkdir()
    for unit in units:
        assert "cuda" not in unit, "CMake expects hipify to rename such a path"
    shell.python(
        "cmake/hipify.py", "-p", copy, "-o", hipified, *(hipified / unit for unit in units), cwd=copy
    )

    ask = "import torch.utils.cpp_extension as e; print(*e.COMMON_HIP_FLAGS, *e.COMMON_HIPCC_FLAGS)"
    torch_flags = shell.python("-c", ask).splitlines()[-1].split()
    hip = compilers.gpu_compiler(target.select("rocm", ["gfx1151"]))
    flags = [*hip.flags, *torch_flags, "-std=c++20", "-DROCM_KERNEL", f"-I{copy / 'kernels-src'}"]
    sources = [re.sub(r"\.cu$", ".hip", unit) for unit in units]
    for source in sources:
        assert (hipified / source).exists(), "hipify skips a file with no kernel and no CUDA call"
    # HIP's own headers would be most of each file's time, so they are parsed once.
    (hipified / "runtime.hip").write_text("#include <hip/hip_runtime.h>\n")
    clang = [*hip.program, *flags, "--offload-device-only"]
    shell.run(*clang, "-S", "-Xclang", "-emit-pch", "runtime.hip", "-o", "runtime.pch", cwd=hipified)
    shell.run(*clang, "-include-pch", "runtime.pch", "-fsyntax-only", *sources, cwd=hipified)


def test_the_copy_never_overwrites_a_folder_in_use(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "is in use" in shell.tool("builder", tmp_path, fails=True)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
