"""Builds with Hugging Face's kernel-builder, without Nix: python -m tools.builder DIR [BACKEND] [--arch X]

It works on a copy, because the crate overwrites pyproject.toml and reads only an older build.toml.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import tomlkit

from tools import builder_crate, compilers, config, installed, target, variant
from tools.errors import ToolError, output_of, run_command
from tools.target import Target

_MARKER = ".lanewise-copy"


def prepare(copy: Path, chosen: Target) -> None:
    """Copies the project, converts its build.toml, and has kernel-builder check it and write the CMake."""
    _copy_listed_files(config.load(), copy)
    (copy / "build.toml").write_text(_converted(chosen))
    output_of(builder_crate.program(), "check-config", copy)
    # The crate's own id would come from whatever Git repository lies above the copy.
    output_of(builder_crate.program(), "create-pyproject", "--unique-id", os.urandom(6).hex(), copy)
    if chosen.backend == "rocm":
        _allow_archs(copy / "CMakeLists.txt", chosen.archs)


def build(copy: Path, chosen: Target, *, optimize: bool = True) -> Path:
    """Runs the CMake project that `prepare` made, and returns the variant's folder."""
    cmake = shutil.which("cmake", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if cmake is None:
        raise ToolError("kernel-builder needs CMake 3.26 or later: pip install cmake")
    language = {"cpu": "CPU", "cuda": "CUDA", "rocm": "HIP"}[chosen.backend]
    options = [
        f"-DGPU_LANG={language}",
        f"-DPython3_EXECUTABLE={sys.executable}",
        "-DCMAKE_BUILD_TYPE=Release",
        *([] if optimize else ["-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DNDEBUG"]),
    ]
    if toolkit := installed.torch_toolkit("cuda"):  # Such a torch asks for CUDA in a CPU build too.
        home = _cuda_home(compilers.find_nvcc(toolkit), copy / "cuda-toolkit")
        options += [f"-DCUDA_TOOLKIT_ROOT_DIR={home}", f"-DCMAKE_CUDA_COMPILER={home / 'bin/nvcc'}"]
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    env = os.environ | {"PATH": f"{Path(cmake).parent}{os.pathsep}{os.environ['PATH']}"}
    work = copy / "cmake-build"
    for arguments in (
        ["-G", "Ninja", "-S", str(copy), "-B", str(work), *options],
        ["--build", str(work), "--parallel", jobs, "--target", "local_install"],
    ):
        if subprocess.run([cmake, *arguments], env=env, stdout=2, check=False).returncode != 0:
            raise ToolError("kernel-builder's CMake project failed; its messages are above")
    (folder,) = (copy / "build").iterdir()
    variant.write_metadata(folder, variant.read_metadata(folder))  # Only the Nix route adds the digest.
    return folder


def _copy_listed_files(project: config.Config, copy: Path) -> None:
    """As under Nix, a file that build.toml does not list is not there."""
    if (copy / _MARKER).exists():
        shutil.rmtree(copy)
    elif copy.exists() and (copy.is_file() or any(copy.iterdir())):
        raise ToolError(f"{copy} is in use: name a new or empty folder")
    listed = {
        project.root / name for section in (project.host, *project.gpu.values()) for name in section.files
    }
    copy.mkdir(parents=True, exist_ok=True)
    (copy / _MARKER).touch()
    for source in (*listed, *project.python_files, project.root / "CARD.md"):
        destination = copy / source.relative_to(project.root)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, destination)


def _converted(chosen: Target) -> str:
    """The crate's format has no `edition`, and says `backend = "cuda"` for `language = "cpp-cuda"`."""
    document = config.read_toml(config.ROOT / "build.toml")
    del document["general"]["edition"]
    for kernel in document["kernel"].values():
        kernel["backend"] = kernel.pop("language").removeprefix("cpp-")
        if kernel["backend"] == chosen.backend:
            kernel["cuda-capabilities" if chosen.backend == "cuda" else "rocm-archs"] = list(chosen.archs)
    return tomlkit.dumps(document)


def _allow_archs(cmake_lists: Path, archs: Sequence[str]) -> None:
    """The crate drops, without a word, every architecture outside a fixed list that lacks gfx1151."""
    line = f'set(HIP_SUPPORTED_ARCHS "{";".join(archs)}")'
    text, changes = re.subn(r'set\(HIP_SUPPORTED_ARCHS "[^"]*"\)', line, cmake_lists.read_text())
    if changes != 1:
        raise ToolError(
            f"{cmake_lists} does not set HIP_SUPPORTED_ARCHS as version {builder_crate.VERSION} does"
        )
    cmake_lists.write_text(text)


def _cuda_home(nvcc: Path, links: Path) -> Path:
    """CMake looks for libcudart.so, where NVIDIA's wheels have only libcudart.so.13."""
    home = nvcc.resolve().parent.parent
    if (home / "lib64").exists() or not (home / "nvvm").exists():
        return home
    shutil.rmtree(links, ignore_errors=True)
    for folder in ("bin", "lib"):
        (links / folder).mkdir(parents=True)
        for file in (home / folder).iterdir():
            for name in {file.name, re.sub(r"\.so\.\d+$", ".so", file.name)}:
                if not (links / folder / name).exists():
                    (links / folder / name).symlink_to(file)
    for name, destination in {
        "include": home / "include",
        "nvvm": home / "nvvm",
        "lib64": links / "lib",
    }.items():
        (links / name).symlink_to(destination)
    return links


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.builder", description="Builds with kernel-builder."
    )
    parser.add_argument("copy", type=Path, help="a new folder for the copy; the variant goes in its build/")
    parser.add_argument("backend", nargs="?", choices=target.BACKENDS, default="cpu")
    parser.add_argument("--arch", action="append", default=[], help="only this GPU: sm_90a, gfx1151, ...")
    parser.add_argument("--prepare-only", action="store_true", help="stop before running CMake")
    parser.add_argument(
        "--no-optimize", action="store_true", help="a quick build, whose CPU kernels are slow"
    )
    options = parser.parse_args()
    copy, chosen = options.copy.absolute(), target.select(options.backend, options.arch)
    prepare(copy, chosen)
    print(copy if options.prepare_only else build(copy, chosen, optimize=not options.no_optimize))


if __name__ == "__main__":
    run_command(main)
