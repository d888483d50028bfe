"""Finds the compilers for a target, and the flags that aim them at it."""

import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from tools import installed, toolchains
from tools.errors import ToolError, output_of
from tools.installed import Version
from tools.target import Target

# nvcc reads these itself, where Ninja cannot see a change. The build moves them to the command line.
NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


@dataclass(frozen=True)
class Compiler:
    program: tuple[str, ...]
    flags: tuple[str, ...]
    user_flags: tuple[str, ...]

    def version(self) -> str:
        return output_of(*self.program, "--version")


def host_compiler(target: Target) -> Compiler:
    if target.portable:
        program = [str(toolchains.manylinux_compiler(target.machine))]
    else:
        names = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX") else [["c++"], ["g++"], ["clang++"]]
        program = next((words for words in names if shutil.which(words[0])), [])
    if not program:
        raise ToolError("no C++ compiler: install g++ or clang++ (apt-get install g++), or set CXX to one")
    flags = ("-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", "-Wno-psabi")
    return Compiler(tuple(program), flags, _from_environment("CXXFLAGS"))


def gpu_compiler(target: Target) -> Compiler:
    return _cuda_compiler(target) if target.backend == "cuda" else _hip_compiler(target)


def find_nvcc(toolkit: Version, *, exact: bool = False) -> Path:
    """An installed CUDA before the wheels' one, but the toolkit's own minor version before any other."""
    major, minor = toolkit
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    candidates = _existing(
        *(f"{home}/bin/nvcc" for home in homes if home),
        shutil.which("nvcc"),
        f"/usr/local/cuda-{major}.{minor}/bin/nvcc",
        "/usr/local/cuda/bin/nvcc",
        installed.find(f"nvidia/cu{major}/bin/nvcc"),
    )
    versions = {path: _nvcc_version(path) for path in candidates}
    usable = [path for path, version in versions.items() if version == toolkit]
    usable += [path for path, version in versions.items() if version[0] == major and not exact]
    if usable:
        return usable[0]
    wheels = f"run pip install '{nvcc_requirement(toolkit)}', or " if major >= 13 else ""
    others = "".join(f" {path} is {version[0]}.{version[1]}." for path, version in versions.items())
    raise ToolError(
        f"no nvcc for CUDA {major}.{minor}: {wheels}install that CUDA toolkit and set CUDA_HOME.{others}"
    )


def missing_wheels(target: Target) -> list[str]:
    """What pip must add before `target` can be built. PyPI has a whole nvcc only from CUDA 13."""
    if target.backend != "cuda" or target.toolkit < (13, 0):
        return []
    try:
        find_nvcc(target.toolkit)
    except ToolError:
        return [nvcc_requirement(target.toolkit)]
    return []


def nvcc_requirement(toolkit: Version) -> str:
    return f"cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={toolkit[0]}.{toolkit[1]}.*"


def _nvcc_version(nvcc: Path) -> Version:
    return installed.parse_version(output_of(nvcc, "--version").partition("release")[2])


def _cuda_compiler(target: Target) -> Compiler:
    nvcc = find_nvcc(target.toolkit, exact=target.portable)
    flags = [
        "-ccbin",
        host_compiler(target).program[-1],
        "-Xcompiler=-fPIC,-fvisibility=hidden",
        "-Xptxas=-v",
    ]
    flags.append("--expt-relaxed-constexpr")  # As kernel-builder has it.
    for arch in target.archs:
        number = arch.removesuffix("+PTX").replace(".", "")
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if arch.endswith("+PTX"):
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return Compiler((str(nvcc),), tuple(flags), _from_environment("CUDAFLAGS", *NVCC_VARIABLES))


def _hip_compiler(target: Target) -> Compiler:
    """A portable build adds no flag here, so the objects that we release are those that we emulate."""
    program, sdk_flags = (not target.portable and _installed_rocm()) or _assembled_rocm()
    flags = ["-x", "hip", *sdk_flags, "-fPIC", "-fvisibility=hidden", "-Wall"]
    flags += [f"--offload-arch={arch}" for arch in target.archs]
    return Compiler((str(program),), tuple(flags), _from_environment("HIPFLAGS"))


def _installed_rocm() -> tuple[Path, list[str]] | None:
    """A system's ROCm, or the one that AMD's torch wheels bring."""
    hipcc = shutil.which("hipcc")
    roots = _existing(
        os.environ.get("ROCM_PATH"),
        os.environ.get("ROCM_HOME"),
        installed.find("_rocm_sdk_core"),
        hipcc and Path(hipcc).resolve().parent.parent,
        "/opt/rocm",
    )
    for root in roots:
        clangs = _existing(root / "lib/llvm/bin/clang++", root / "llvm/bin/clang++")
        if clangs and (root / "include/hip/hip_runtime.h").exists():
            bitcode = _existing(root / "amdgcn/bitcode", root / "lib/llvm/amdgcn/bitcode")
            libs = [f"--rocm-device-lib-path={path}" for path in bitcode[:1]]
            return clangs[0], [f"--rocm-path={root}", *libs]
    return None


def _assembled_rocm() -> tuple[Path, list[str]]:
    """Upstream clang, the HIP headers that triton carries, and conda-forge's device libraries."""
    clang = shutil.which("clang++-22")
    headers = installed.find("triton/backends/amd/include/hip")
    if clang is None or headers is None:
        raise ToolError(
            "no HIP compiler: install ROCm and set ROCM_PATH, or do without ROCm by running "
            "apt-get install clang-22 lld-22 llvm-22 clang-tools-22 and pip install triton"
        )
    version_header = (headers / "hip_version.h").read_text()
    version = ".".join(re.findall(r"#define HIP_VERSION_(?:MAJOR|MINOR) (\d+)", version_header)) + ".0"
    sdk = toolchains.cached(f"hip-{version}", lambda folder: shutil.copytree(headers, folder / "include/hip"))
    libs = toolchains.rocm_device_libs()
    return Path(clang), [f"--rocm-path={sdk}", f"--hip-version={version}", f"--rocm-device-lib-path={libs}"]


def _existing(*paths: str | Path | None) -> list[Path]:
    return [Path(path) for path in paths if path and Path(path).exists()]


def _from_environment(*names: str) -> tuple[str, ...]:
    return tuple(word for name in names for word in shlex.split(os.environ.get(name, "")))
