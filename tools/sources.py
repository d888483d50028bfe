"""Refreshes build.toml's lists and the root SHA256SUMS from the tree: python -m tools.sources [--check]"""

import argparse
from pathlib import Path

import tomlkit

from tools import checksums, config
from tools.errors import ToolError, run_command


def build_inputs(root: Path) -> list[Path]:
    files = [root / name for name in ("build.toml", "flake.nix", "pyproject.toml")]
    for folder in ("kernels-src", "torch-ext", "tools"):
        files += [path for path in (root / folder).rglob("*") if path.is_file() and path.suffix != ".pyc"]
    return files


def refresh(root: Path) -> None:
    (root / "build.toml").write_text(_with_current_lists(root))
    checksums.write(root, build_inputs(root))


def stale(root: Path) -> list[str]:
    is_listed = (root / "build.toml").read_text() == _with_current_lists(root)
    lists = [] if is_listed else ["build.toml's src lists differ from the files in the tree"]
    return lists + checksums.differences(root, build_inputs(root))


def _with_current_lists(root: Path) -> str:
    """kernel-builder's Nix route sees only listed files, so every backend's lists have its headers too."""

    def find(folder: str, *suffixes: str) -> list[str]:
        paths = (path for path in (root / folder).rglob("*") if path.suffix in suffixes)
        return sorted(path.relative_to(root).as_posix() for path in paths)

    gpu = find("kernels-src", ".cu", ".cuh")
    document = tomlkit.parse((root / "build.toml").read_text())
    for section, files in (
        (document["torch"], find("torch-ext", ".cpp", ".h") + find("kernels-src", ".cpp", ".h", ".inc")),
        (document["kernel"]["cuda"], gpu),
        (document["kernel"]["rocm"], [name for name in gpu if not name.endswith(("hopper.cu", "nvidia.cu"))]),
    ):
        listed = tomlkit.array()
        listed.extend(files)
        section["src"] = listed.multiline(True)
    return tomlkit.dumps(document)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.sources", description=__doc__.partition(":")[0])
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if either is stale")
    if not parser.parse_args().check:
        refresh(config.ROOT)
    elif problems := stale(config.ROOT):
        raise ToolError("\n".join([*problems, "Run python -m tools.sources, and commit the result."]))


if __name__ == "__main__":
    run_command(main)
