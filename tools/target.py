"""What a variant is built for: a backend, its toolkit, a host machine and GPU architectures."""

import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tools import config, installed
from tools.errors import ToolError
from tools.installed import Version

BACKENDS = ("cpu", "cuda", "rocm")
MACHINES = ("x86_64", "aarch64")
RELEASE_TOOLKITS = {"cuda": (13, 0), "rocm": (7, 0)}
JETSON_ARCHS = ("11.0",)  # These GPUs come on one chip with an Arm host.


@dataclass(frozen=True)
class Target:
    backend: str
    machine: str
    archs: tuple[str, ...] = ()
    toolkit: Version = (0, 0)
    runtime: str | None = None  # The GPU runtime's soname.
    portable: bool = False  # For any manylinux_2_28 system, not just this one.

    def variant(self, stable_abi: str) -> str:
        major, minor = self.toolkit
        compute = {"cpu": "cpu", "cuda": f"cu{major}{minor}", "rocm": f"rocm{major}{minor}"}[self.backend]
        return f"torch-stable-abi{stable_abi.replace('.', '')}-{compute}-{self.machine}-linux"


def select(
    backend: str, archs: Sequence[str] = (), *, machine: str | None = None, portable: bool = False
) -> Target:
    """A local build follows the installed torch. A portable or cross build takes the release's toolkit."""
    machine = machine or platform.machine()
    if platform.system() != "Linux" or machine not in MACHINES:
        raise ToolError(f"Lanewise builds for Linux on x86_64 or aarch64, not {platform.system()} {machine}")
    portable = portable or machine != platform.machine()
    if backend == "cpu":
        return Target(backend, machine, portable=portable)

    toolkit = (not portable and installed.torch_toolkit(backend)) or RELEASE_TOOLKITS[backend]
    usual_runtime = f"{'libcudart' if backend == 'cuda' else 'libamdhip64'}.so.{toolkit[0]}"
    runtime = (not portable and installed.torch_runtime(backend)) or usual_runtime
    chosen = [_parse_arch(backend, arch) for arch in archs] or _default_archs(backend, machine, toolkit)
    return Target(backend, machine, tuple(sorted(set(chosen))), toolkit, runtime, portable)


def backend_of(arch: str) -> str:
    return "rocm" if arch.startswith("gfx") else "cuda"


def present_gpus() -> tuple[str, list[str]]:
    """The backend and architectures of the GPUs that torch sees, or ("cpu", [])."""
    import torch

    if not torch.cuda.is_available():
        return "cpu", []
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    if torch.version.hip:
        names = [gpu.gcnArchName.split(":")[0] for gpu in gpus]
        return "rocm", _usable("rocm", names)
    return "cuda", _usable("cuda", [f"{gpu.major}.{gpu.minor}" for gpu in gpus])


def _usable(backend: str, archs: list[str]) -> list[str]:
    """Passes over the small integrated GPU that often sits beside a card."""
    return [arch for arch in archs if _is_supported(backend, arch)] or archs


def _is_supported(backend: str, arch: str) -> bool:
    if backend == "rocm":
        return re.fullmatch(r"gfx11[05]\d", arch) is not None
    return re.fullmatch(r"([89]|[1-9]\d)\.\d[af]?(\+PTX)?", arch) is not None


def _parse_arch(backend: str, text: str) -> str:
    arch = re.sub(r"^sm_(\d+)(\d)", r"\1.\2", text)
    if not _is_supported(backend, arch):
        accepted = "RDNA3, such as gfx1100" if backend == "rocm" else "8.0 or later, such as 8.6 or sm_90a"
        raise ToolError(
            f"cannot build {backend} for {text}: the kernels need {accepted}. "
            "To use only the CPU, hide the GPU with CUDA_VISIBLE_DEVICES=-1."
        )
    return "9.0a" if arch == "9.0" else arch  # Only the "a" target has wgmma.


def _default_archs(backend: str, machine: str, toolkit: Version) -> list[str]:
    listed = config.load().gpu[backend].archs
    if backend == "rocm":
        return list(listed)
    is_jetson = machine == "aarch64" and toolkit >= (13, 0)
    return [arch for arch in listed if (arch in JETSON_ARCHS) == is_jetson]
