"""What a variant must meet before anyone else gets it. Nothing here runs the variant's code."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import kernel_abi_check
import torch_abi_audit
from kernels._rust import Metadata

from tools import elf, fatbin, hip, installed, python_checks, target, variant

MANYLINUX = "manylinux_2_28"
_FOLDER_NAME = re.compile(r"torch-stable-abi(\d)(\d+)-(cpu|cu|rocm)(\d*)-(x86_64|aarch64)-linux")
_ALWAYS_THERE = re.compile(
    r"(libtorch|libtorch_cpu|libc|libm|libdl|librt|libpthread|libgcc_s|ld-linux-.*)\.so.*"
)


def problems(folder: Path) -> list[str]:
    return [f"{folder.name}: {problem}" for problem in _problems(folder)]


def _problems(folder: Path) -> Iterator[str]:
    name = _FOLDER_NAME.fullmatch(folder.name)
    if name is None:
        yield "this is not the name of a stable-ABI variant"
        return
    try:
        Metadata.read_from_file(folder / "metadata.json")
    except ValueError as error:
        yield f"kernels cannot read metadata.json: {error}"
        return
    abi_major, abi_minor, compute, toolkit, machine = name.groups()
    metadata = variant.read_metadata(folder)
    backend = "cuda" if compute == "cu" else compute
    if metadata["backend"]["type"] != backend:
        yield f"metadata.json is for {metadata['backend']['type']}"
    yield from _digest_problems(folder, metadata)
    yield from python_checks.problems(folder)

    library = folder / f"{metadata['id']}.abi3.so"
    if list(folder.rglob("*.so")) != [library] or not elf.is_library(library):
        yield f"it must hold one shared library, {library.name}"
        return
    if elf.machine(library) != machine:
        yield f"the library is for {elf.machine(library)}"
    runtimes = {"cuda": f"libcudart.so.{toolkit[:-1]}", "rocm": f"libamdhip64.so.{hip.RELEASE_MAJOR}"}
    yield from _link_problems(library, runtimes.get(backend, ""))
    yield from _abi_problems(library, (int(abi_major), int(abi_minor)))
    if backend != "cpu":
        yield from _arch_problems(library, backend, metadata["backend"].get("archs") or [])


def _digest_problems(folder: Path, metadata: dict[str, Any]) -> Iterator[str]:
    listed, found = (metadata.get("digest") or {}).get("files", {}), variant.digests(folder)
    for name in sorted(listed.keys() | found):
        if listed.get(name) != found.get(name):
            yield f"{name} does not match the digest in metadata.json"


def _link_problems(library: Path, runtime: str) -> Iterator[str]:
    for path in elf.dynamic_entries(library, "RPATH") + elf.dynamic_entries(library, "RUNPATH"):
        yield f"the library has the rpath {path}"
    needed = elf.dynamic_entries(library, "NEEDED")
    for name in needed:
        if name != runtime and not _ALWAYS_THERE.fullmatch(name):
            yield f"the library needs {name}, which users may lack"
    if runtime and runtime not in needed:
        yield f"the library does not name {runtime} as needed"
    # Any other export could be bound to the same name in another build in the process.
    entry_point = f"PyInit_{library.name.partition('.')[0]}"
    if (exports := elf.exports(library)) != [entry_point]:
        yield f"the library must export {entry_point} alone, and has {len(exports)} exports"


def _abi_problems(library: Path, stable_abi: installed.Version) -> Iterator[str]:
    if not elf.has_symbol_table(library):
        yield "the library is stripped, which would hide its symbols from the ABI check"
    binary = kernel_abi_check.ObjectFile(library)
    for symbol in binary.check_manylinux(MANYLINUX):
        yield f"{symbol.name} needs {symbol.dep} {symbol.version}, which is past {MANYLINUX}"
    for violation in binary.check_python_abi(".".join(map(str, python_checks.OLDEST_PYTHON))):
        yield f"{violation.name} is not in Python 3.9's stable ABI"

    report = torch_abi_audit.inspect_extension(library)
    if report.error:
        yield f"torch-abi-audit failed: {report.error}"
    for name in (*report.torch.unstable_symbols, *report.torch.unknown_shim_symbols):
        yield f"{name} is not in torch's stable ABI"
    if installed.parse_version(report.torch.min_torch_version or "0.0") > stable_abi:
        yield f"the library needs torch {report.torch.min_torch_version}"


def _arch_problems(library: Path, backend: str, declared: list[str]) -> Iterator[str]:
    images = fatbin.count_images(library, backend)
    promised = {*declared, *(arch.removesuffix("+PTX") for arch in declared)}
    if not declared:
        yield "metadata.json lists no architecture"
    for arch in sorted(promised):
        if images[target.code_object(arch)] < max(images.values(), default=1):
            yield f"metadata.json lists {arch}, but the library lacks code for it"
    for arch in sorted(images.keys() - set(map(target.code_object, promised))):
        yield f"the library has code for {arch}, which metadata.json does not list"
