"""SHA256SUMS files, in the format of `sha256sum`."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

NAME = "SHA256SUMS"


def write(folder: Path, files: Iterable[Path]) -> None:
    (folder / NAME).write_text(
        "".join(f"{digest}  {name}\n" for name, digest in _hash(folder, files).items())
    )


def differences(folder: Path, files: Iterable[Path]) -> list[str]:
    """Unlike `sha256sum --check`, it also notices a file that the list lacks."""
    if not (folder / NAME).exists():
        return [f"{folder / NAME} is missing"]
    lines = (line.partition("  ") for line in (folder / NAME).read_text().splitlines())
    listed, found = {name: digest for digest, _, name in lines}, _hash(folder, files)
    return [
        *(f"{name} is not in {NAME}" for name in sorted(found.keys() - listed)),
        *(f"{name} is in {NAME}, but missing" for name in sorted(listed.keys() - found)),
        *(f"{name} differs from {NAME}" for name in found if listed.get(name, found[name]) != found[name]),
    ]


def _hash(folder: Path, files: Iterable[Path]) -> dict[str, str]:
    names = sorted(path.relative_to(folder).as_posix() for path in files)
    return {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in names}
