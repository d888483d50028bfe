"""Keeps build.toml's lists equal to the files in the tree: python -m tools.sources"""

from pathlib import Path

import tomlkit

from tools import config


def expected_lists(root: Path = config.ROOT) -> dict[str, list[str]]:
    """Each section's `src`. kernel-builder's Nix route sees only listed files, so headers are in them too."""

    def find(folder: str, *suffixes: str) -> list[str]:
        paths = (path for path in (root / folder).rglob("*") if path.suffix in suffixes)
        return sorted(path.relative_to(root).as_posix() for path in paths)

    gpu = find("kernels-src", ".cu", ".cuh")
    return {
        "torch": find("torch-ext", ".cpp", ".h") + find("kernels-src", ".cpp", ".h", ".inc"),
        "cuda": gpu,
        "rocm": [name for name in gpu if not name.endswith("_hopper.cu")],
    }


def main() -> None:
    path = config.ROOT / "build.toml"
    document = tomlkit.parse(path.read_text())
    for name, files in expected_lists().items():
        listed = tomlkit.array()
        listed.extend(files)
        (document["torch"] if name == "torch" else document["kernel"][name])["src"] = listed.multiline(True)
    path.write_text(tomlkit.dumps(document))


if __name__ == "__main__":
    main()
