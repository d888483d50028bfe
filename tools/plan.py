"""The compile and link steps of one variant.

An object's folder is named after the command that makes it. So variants share every object that they can,
and going back to earlier flags or architectures compiles nothing.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tools import compilers, installed
from tools.compilers import Compiler
from tools.config import Config, Section
from tools.ninja import Step, shell
from tools.target import Target

WORK = Path(".build")
TEMPLATES = Path("tools/templates")
_GPU_DEFINES = {
    "cuda": ["-DCUDA_KERNEL", "-DUSE_CUDA=1"],
    "rocm": ["-DROCM_KERNEL", "-DUSE_ROCM=1"],
}


@dataclass(frozen=True)
class Extras:
    """What a test adds to a variant. The kernels' objects stay those of the plain build."""

    binding_defines: Sequence[str] = ()  # Seen only by the sources that spell them out, so by no header.
    binding_flags: Sequence[str] = ()  # After all others.
    link_flags: Sequence[str] = ()
    link_inputs: Sequence[Path] = ()  # Objects or libraries, by absolute path.


@dataclass(frozen=True)
class Plan:
    id: str  # Names the op namespace and the module. It changes with anything that goes into the variant.
    steps: list[Step]
    library: Path
    gpu_objects: list[Path]


@dataclass(frozen=True)
class _Group:
    """Sources that are compiled with one command."""

    label: str
    command: tuple[str, ...]
    compiler_version: str
    sources: list[str]

    @property
    def folder(self) -> Path:
        return WORK / "objects" / f"{self.label}-{_hash(*self.command, self.compiler_version)[:8]}"


def make(config: Config, target: Target, extras: Extras) -> Plan:
    host = compilers.host_compiler(target)
    cpu_kernels, binding = _host_groups(config, target, host, extras)
    gpu = [] if target.backend == "cpu" else [_gpu_group(config, target)]
    link_flags = [*_link_flags(target), *extras.link_flags]
    needed = ["libtorch_cpu.so", "libtorch.so", *filter(None, [target.runtime])]
    variant = target.variant(config.stable_abi)
    settings = [variant, *link_flags, *map(str, extras.link_inputs), *needed]
    settings += extras.binding_defines
    build_id = _build_id(config, target, settings + [str(g.folder) for g in (cpu_kernels, binding, *gpu)])

    # The id changes with every edit, so a define goes only to the files that spell it out.
    def defines_for(source: str) -> list[str]:
        text = (config.root / source).read_text(encoding="utf-8")
        defines = [f"TORCH_EXTENSION_NAME={build_id}", *extras.binding_defines]
        defines += ["LANEWISE_HAS_GPU"] if gpu else []
        return [f"-D{define}" for define in defines if define.partition("=")[0] in text]

    gpu_steps = [_compile(group, source) for group in gpu for source in group.sources]
    objects = gpu_steps + [_compile(cpu_kernels, source) for source in cpu_kernels.sources]
    binding_steps = [_compile(binding, source, defines_for(source), variant) for source in binding.sources]
    objects += binding_steps
    no_gpu = [] if gpu else [_no_gpu(binding.folder, [step.output for step in binding_steps])]
    stubs = [_stub(host, target, soname) for soname in needed]
    code = [*(step.output for step in objects + no_gpu), *extras.link_inputs]
    link = _link(host, [*host.user_flags, *link_flags], code, [step.output for step in stubs])
    return Plan(build_id, [*objects, *no_gpu, *stubs, link], link.output, [step.output for step in gpu_steps])


def log_of(gpu_object: Path) -> Path:
    """Holds ptxas's count of each CUDA kernel's registers, shared memory and spills."""
    return gpu_object.with_suffix(".log")


def _host_groups(config: Config, target: Target, host: Compiler, extras: Extras) -> list[_Group]:
    major, minor = installed.parse_version(config.stable_abi)
    binding_flags = [
        f"-DTORCH_TARGET_VERSION={major << 56 | minor << 48:#018x}",
        f"-I{TEMPLATES}",
        f"-isystem{installed.torch_folder() / 'include'}",
    ]
    binding = [name for name in config.host.units if name.startswith("torch-ext/")]
    kernels = [name for name in config.host.units if name not in binding]
    version = host.version()
    return [
        _Group(f"cpu-{target.machine}", _command(host, config.host, []), version, kernels),
        _Group(
            f"binding-{target.machine}",
            (*_command(host, config.host, binding_flags), *extras.binding_flags),
            f"{version} torch {installed.torch_version()}",
            binding,
        ),
    ]


def _gpu_group(config: Config, target: Target) -> _Group:
    section, compiler = config.gpu[target.backend], compilers.gpu_compiler(target)
    command = _command(compiler, section, _GPU_DEFINES[target.backend])
    return _Group(
        "-".join([target.backend, *target.code_objects]), command, compiler.version(), section.units
    )


def _command(compiler: Compiler, section: Section, extra: list[str]) -> tuple[str, ...]:
    includes = [f"-I{folder}" for folder in section.includes]
    flags = [*compiler.flags, *section.flags, *includes, *extra, *compiler.user_flags]
    return (*compiler.program, "-std=c++17", "-O3", "-DNDEBUG", *flags)


def _compile(group: _Group, source: str, defines: Sequence[str] = (), variant: str = "") -> Step:
    output = group.folder / (variant if defines else "") / f"{source}.o"
    depfile = output.with_suffix(".d")
    command = shell(*group.command, *defines, "-MMD", "-MF", depfile, "-c", source, "-o", output)
    if "-Xptxas=-v" in group.command:  # The counts go to the log alone; warnings and errors are shown too.
        log, counts = shell(log_of(output)), "^ptxas info *: [^(]|bytes stack frame"
        command = f"{command} >{log} 2>&1; status=$?; grep -Ev {shell(counts)} {log}; exit $status"
    return Step(f"{group.label} {source}", command, output, [Path(source)], depfile)


def _no_gpu(folder: Path, binding: list[Path]) -> Step:
    """A linker script that defines the GPU functions which the shared binding names, for a CPU variant."""
    output = folder / "no_gpu.ld"
    define = r"s/^ *U (.*(3gpu7Context|gpu_context).*)/\1 = lanewise_no_gpu;/p"
    command = f"{shell('nm', *binding)} | {shell('sed', '-En', define)} | sort -u >{shell(output)}"
    return Step("stub the GPU functions", command, output, binding)


def _link(host: Compiler, flags: list[str], code: list[Path], stubs: list[Path]) -> Step:
    command = shell(*host.program, "-shared", *flags, *code, "-Wl,--no-as-needed", *stubs, "-Wl,--as-needed")
    output = WORK / "linked" / f"{_hash(command)[:8]}.so"
    return Step("link", f"{command} -o {shell(output)}", output, [*code, *stubs, TEMPLATES / "exports.map"])


def _stub(host: Compiler, target: Target, soname: str) -> Step:
    """An empty library that makes ours name `soname` as needed. Torch has loaded the real one by then."""
    output = WORK / "stubs" / f"{target.machine}-{_hash(*host.program)[:8]}" / soname
    flags = ["-shared", "-nostdlib", f"-Wl,-soname,{soname}", "-x", "c++", "/dev/null"]
    return Step(f"stub {soname}", shell(*host.program, *flags, "-o", output), output)


def _link_flags(target: Target) -> list[str]:
    flags = [f"-Wl,--version-script={TEMPLATES / 'exports.map'}"]
    if compilers.uses_release_compiler(target):
        # The symbol table stays: the Hub's ABI checker reads it, and passes a library without one.
        flags += ["-static-libstdc++", "-Wl,--gc-sections", "-Wl,--strip-debug"]
    return flags


def _build_id(config: Config, target: Target, settings: list[str]) -> str:
    # Headers are found, not listed, so that one which build.toml has yet to name still counts.
    folders = [config.root / name for name in (*config.host.includes, str(TEMPLATES))]
    files = sorted(path for folder in folders for path in folder.rglob("*") if path.is_file())
    contents = [
        f"{path.relative_to(config.root)} {hashlib.sha256(path.read_bytes()).hexdigest()}"
        for path in [config.root / "build.toml", *files]
        if "__pycache__" not in path.parts
    ]
    return f"_{config.name}_{target.backend}_{_hash(*settings, *contents)[:12]}"


def _hash(*words: str) -> str:
    return hashlib.sha256("\0".join(words).encode()).hexdigest()
