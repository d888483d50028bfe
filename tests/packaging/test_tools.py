"""The tools' choices and messages. Nothing is compiled, so these run everywhere."""

import platform
import shutil

import pytest

from tests.packaging import shell
from tools import compilers, installed, sources, target
from tools.errors import ToolError


@pytest.fixture
def torch_is(monkeypatch):
    def pretend(machine="x86_64", **facts):
        monkeypatch.setattr(platform, "machine", lambda: machine)
        monkeypatch.setattr(installed, "_torch_facts", lambda: facts)
        monkeypatch.setattr(installed, "torch_runtime", lambda backend: None)

    return pretend


@pytest.mark.parametrize(
    ("facts", "backend", "name", "archs", "runtime"),
    [
        ({"cuda": "13.0"}, "cuda", "cu130-x86_64", ("8.0+PTX", "9.0a"), "libcudart.so.13"),
        ({"cuda": "12.8"}, "cuda", "cu128-x86_64", ("8.0+PTX", "9.0a"), "libcudart.so.12"),
        ({"cuda": "13.0", "machine": "aarch64"}, "cuda", "cu130-aarch64", ("11.0",), "libcudart.so.13"),
        (
            {"cuda": "12.6", "machine": "aarch64"},
            "cuda",
            "cu126-aarch64",
            ("8.0+PTX", "9.0a"),
            "libcudart.so.12",
        ),
        ({"hip": "6.4.43482-0f2d"}, "rocm", "rocm64-x86_64", ("gfx1100", "gfx1151"), "libamdhip64.so.6"),
        (
            {"hip": "7.2.1", "rocm": "7.10.0"},
            "rocm",
            "rocm710-x86_64",
            ("gfx1100", "gfx1151"),
            "libamdhip64.so.7",
        ),
        ({"cuda": "13.0"}, "rocm", "rocm70-x86_64", ("gfx1100", "gfx1151"), "libamdhip64.so.7"),
    ],
)
def test_a_local_build_follows_torch(torch_is, facts, backend, name, archs, runtime):
    torch_is(**facts)
    chosen = target.select(backend)
    assert chosen.variant("2.10") == f"torch-stable-abi210-{name}-linux"
    assert (chosen.archs, chosen.runtime) == (archs, runtime)


def test_a_portable_build_does_not(torch_is):
    torch_is(cuda="12.8")
    assert target.select("cuda", portable=True).toolkit == (13, 0)
    assert target.select("cuda", machine="aarch64").toolkit == (13, 0)


@pytest.mark.parametrize(
    ("spelling", "arch"),
    [("sm_90a", "9.0a"), ("9.0", "9.0a"), ("sm_110", "11.0"), ("8.6", "8.6"), ("12.1", "12.1")],
)
def test_cuda_architectures_have_two_spellings(spelling, arch):
    assert target.select("cuda", [spelling]).archs == (arch,)


@pytest.mark.parametrize(
    ("arguments", "env", "expected"),
    [
        (["metal"], {}, "choose from cpu, cuda, rocm"),
        (["--arch", "7.5"], {}, "8.0 or later"),
        (["--arch", "gfx90a"], {}, "need RDNA3"),
        (["cpu", "--arch", "gfx1100"], {}, "is for rocm, which is not being built"),
        (["cpu"], {"CXX": "no-such-compiler"}, "install g++ or clang++"),
        (["cpu"], {"MAX_JOBS": "many"}, "MAX_JOBS must be"),
    ],
)
def test_a_build_that_cannot_work_says_why(arguments, env, expected, tmp_path):
    assert expected in shell.tool("build", *arguments, "--out", tmp_path, env=env, fails=True)
    assert not any(tmp_path.iterdir())


def test_a_missing_gpu_compiler_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(compilers, "_existing", lambda *paths: [])
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(ToolError, match=r"pip install 'cuda-toolkit\[nvcc.*==13\.0\.\*'"):
        compilers.find_nvcc((13, 0))
    with pytest.raises(ToolError, match=r"set ROCM_PATH.*apt-get install clang-22"):
        compilers.gpu_compiler(target.select("rocm"))


def fake_program(path, output=""):
    path.parent.mkdir(parents=True)
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)
    return path


def test_an_installed_cuda_is_used_if_it_matches_torch(tmp_path, monkeypatch):
    nvcc = fake_program(tmp_path / "bin/nvcc", "Cuda compilation tools, release 99.1, V99.1.7")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert compilers.find_nvcc((99, 1)) == compilers.find_nvcc((99, 0)) == nvcc
    with pytest.raises(ToolError, match=r"nvcc is 99\.1"):
        compilers.find_nvcc((98, 0))


def test_an_installed_rocm_is_used(tmp_path, monkeypatch):
    clang = fake_program(tmp_path / "lib/llvm/bin/clang++")
    fake_program(tmp_path / "include/hip/hip_runtime.h")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    compiler = compilers.gpu_compiler(target.select("rocm", ["gfx1151"]))
    assert compiler.program == (str(clang),)
    assert [flag for flag in compiler.flags if "offload-arch" in flag] == ["--offload-arch=gfx1151"]


def test_a_new_or_edited_source_is_noticed_until_the_refresh(tmp_path):
    for path in sources.build_inputs(shell.ROOT):
        copy = tmp_path / path.relative_to(shell.ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    sources.refresh(tmp_path)
    (tmp_path / "kernels-src/arch/new.cuh").touch()
    (tmp_path / "torch-ext/library.cpp").write_text("")
    assert sources.stale(tmp_path) == [
        "build.toml's src lists differ from the files in the tree",
        "kernels-src/arch/new.cuh is not in SHA256SUMS",
        "torch-ext/library.cpp differs from SHA256SUMS",
    ]
    sources.refresh(tmp_path)
    assert sources.stale(tmp_path) == []
    assert (tmp_path / "build.toml").read_text().count("arch/new.cuh") == 2


def test_run_refuses_an_unknown_command_before_installing_anything():
    output = shell.tool("run", "tset", fails=True)
    assert "no command tset" in output and "Installing" not in output
