"""Reads shared libraries of any machine, through binutils' readelf."""

import os
import re
from pathlib import Path

from tools.errors import output_of


def is_library(path: Path) -> bool:
    return path.read_bytes().startswith(b"\x7fELF")


def machine(library: Path) -> str:
    (name,) = re.findall(r"Machine: +(.*)", _readelf(library, "--file-header"))
    return {"Advanced Micro Devices X86-64": "x86_64", "AArch64": "aarch64"}.get(name, str(name))


def has_symbol_table(library: Path) -> bool:
    return ".symtab" in _readelf(library, "--section-headers")


def dynamic_entries(library: Path, tag: str) -> list[str]:
    """The names under a tag such as NEEDED or RUNPATH."""
    return re.findall(rf"\({tag}\).*\[(.*)\]", _readelf(library, "--dynamic"))


def imports(library: Path) -> list[str]:
    """Symbols that the loader must find elsewhere, as `name` or `name@version`."""
    return [name for binding, section, name in _symbols(library) if section == "UND" and binding != "WEAK"]


def exports(library: Path) -> list[str]:
    return [name for binding, section, name in _symbols(library) if section != "UND" and binding != "LOCAL"]


def _symbols(library: Path) -> list[tuple[str, str, str]]:
    row = r"^ *\d+: \w+ +\w+ \w+ +(\w+) +\w+ +(?:\[\w+\] +)?(\w+) (\S+)"
    return re.findall(row, _readelf(library, "--dyn-syms"), re.MULTILINE)


def _readelf(library: Path, option: str) -> str:
    return output_of("readelf", "--wide", option, library, env=os.environ | {"LC_ALL": "C"})
