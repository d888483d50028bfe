"""Reads build.toml, the only list of sources and architectures."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).resolve().parent.parent


def read_toml(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Section:
    """`[torch]` or a `[kernel.X]`. Paths are relative to the root."""

    files: tuple[str, ...]
    includes: tuple[str, ...]
    flags: tuple[str, ...]
    archs: tuple[str, ...]

    @property
    def units(self) -> list[str]:
        return [name for name in self.files if name.endswith((".cpp", ".cu"))]


@dataclass(frozen=True)
class Config:
    root: Path
    name: str
    version: int
    license: str
    stable_abi: str
    host: Section
    gpu: dict[str, Section]

    @property
    def package(self) -> Path:
        return self.root / "torch-ext" / self.name

    @property
    def python_files(self) -> list[Path]:
        return sorted(self.package.rglob("*.py"))


def load(root: Path = ROOT) -> Config:
    table = read_toml(root / "build.toml")
    general, torch = table["general"], table["torch"]
    return Config(
        root=root,
        name=general["name"],
        version=general["version"],
        license=general["license"],
        stable_abi=torch["stable-abi"],
        host=_section(torch, flags="cxx-flags"),
        gpu={
            "cuda": _section(table["kernel"]["cuda"], flags="cuda-flags", archs="cuda-capabilities"),
            "rocm": _section(table["kernel"]["rocm"], flags="hip-flags", archs="rocm-archs"),
        },
    )


def _section(table: dict[str, Any], *, flags: str, archs: str = "") -> Section:
    return Section(*(tuple(table.get(key, ())) for key in ("src", "include", flags, archs)))
