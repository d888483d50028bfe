"""Builds the stand-in HIP runtime, and the rocm variant that runs on it."""

import os
import re
import shutil
from pathlib import Path

from tools import build, compilers, config, installed, ninja, plan, target, toolchains
from tools.errors import ToolError
from tools.ninja import Step, shell

SOURCES = Path(__file__).parent.relative_to(config.ROOT)
WORK = plan.WORK / "rdna3"
ROCM = target.select("rocm")


def llvm(tool: str) -> str:
    if program := shutil.which(f"{tool}-22"):
        return program
    raise ToolError(f"no {tool}-22: apt-get install clang-22 lld-22 llvm-22 clang-tools-22")


def stand_in() -> Path:
    """The interpreter, as a library with libamdhip64's soname."""
    hip_sdk = next(flag for flag in compilers.gpu_compiler(ROCM).flags if flag.startswith("--rocm-path="))
    compile_flags = [
        *("-std=c++20", "-O2", "-march=native", "-fPIC", "-fvisibility=hidden"),
        *("-ffp-contract=off", "-fno-math-errno"),
        *("-Wall", "-Wextra", "-Wno-missing-field-initializers", "-Wno-missing-braces", "-Wno-psabi"),
        f'-DLLVM_OBJDUMP="{llvm("llvm-objdump")}"',
        "-D__HIP_PLATFORM_AMD__",
        f"-isystem{hip_sdk.partition('=')[2]}/include",
        f"-isystem{installed.torch_folder() / 'include'}",
    ]
    steps = []
    for path in sorted((config.ROOT / SOURCES).rglob("*.cpp")):
        source = path.relative_to(config.ROOT)
        output = WORK / source.relative_to(SOURCES).with_suffix(".o")
        depfile = output.with_suffix(".d")
        command = shell(llvm("clang++"), *compile_flags, "-MMD", "-MF", depfile, "-c", source, "-o", output)
        steps.append(Step(str(source), command, output, [source], depfile))

    library, objects = WORK / "stand_in.so", [step.output for step in steps]
    libtorch = installed.torch_folder() / "lib/libtorch_cpu.so"
    link = [llvm("clang++"), "-fuse-ld=lld", "-shared", f"-Wl,-soname,{ROCM.runtime}", *objects, libtorch]
    steps.append(Step("link the stand-in HIP runtime", shell(*link, "-o", library), library, objects))
    with toolchains.locked(config.ROOT / WORK / "lock"):
        jobs = int(os.environ.get("MAX_JOBS") or 0)
        ninja.run(steps, root=config.ROOT, work=WORK, jobs=jobs, env=os.environ)
    return config.ROOT / library


def emulated_variant() -> Path:
    """The rocm variant's own GPU objects, under a binding that sends them CPU tensors."""
    shim = (config.ROOT / SOURCES / "runtime/torch_shim.cpp").read_text()
    wraps = [f"-Wl,--wrap={name}" for name in re.findall(r"__wrap_(\w+)", shim)]
    extras = plan.Extras(binding_defines=["LANEWISE_EMULATED"], link_flags=wraps)
    return build.build(ROCM, config.ROOT / WORK / "variant", extras=extras)
