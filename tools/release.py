"""Builds the release set and checks it: python -m tools.release [--out DIR] [--check-only]"""

import argparse
from pathlib import Path

from tools import build, checks, checksums, config, fatbin, plan, target, variant
from tools.errors import ToolError, run_command

DEFAULT_FOLDER = config.ROOT / "dist/release"
RELEASE_SET = (
    ("cpu", "x86_64"),
    ("cpu", "aarch64"),
    ("cuda", "x86_64"),
    ("cuda", "aarch64"),
    ("rocm", "x86_64"),
)


def make(folder: Path) -> None:
    """Fills `folder` with build/VARIANT/... and, once all of them have passed, SHA256SUMS."""
    (folder / checksums.NAME).unlink(missing_ok=True)
    targets = [target.select(backend, machine=machine, portable=True) for backend, machine in RELEASE_SET]
    built = [build.build(each, folder / "build") for each in targets]
    problems = [
        f"{path} is no part of the release set: remove it" for path in variants(folder) if path not in built
    ]
    problems += [problem for path in built for problem in checks.problems(path)]
    problems += [spill for each in targets if each.archs == target.JETSON_ARCHS for spill in spills(each)]
    hopper = built[RELEASE_SET.index(("cuda", "x86_64"))]
    problems += [
        line for path in hopper.glob("*.so") for line in fatbin.lost_cache_policies(fatbin.hopper_code(path))
    ]
    _refuse(problems)
    checksums.write(folder, variant.files(folder / "build"))


def verify(folder: Path) -> list[Path]:
    """Returns the variants in a release folder, if they pass every check."""
    found = variants(folder)
    if not found:
        raise ToolError(f"{folder / 'build'} holds no variant: run python -m tools.release")
    problems = checksums.differences(folder, variant.files(folder / "build"))
    _refuse(problems + [problem for path in found for problem in checks.problems(path)])
    return found


def variants(folder: Path) -> list[Path]:
    return sorted(folder.glob("build/*"))


def spills(built: target.Target) -> list[str]:
    """We cannot time a Thor, so a spill there would slow its users unseen."""
    logs = [
        config.ROOT / plan.log_of(path) for path in plan.make(config.load(), built, plan.Extras()).gpu_objects
    ]
    return [f"sm_110 {log.stem}: {spill}" for log in logs for spill in fatbin.spills(log.read_text())]


def _refuse(problems: list[str]) -> None:
    if problems:
        raise ToolError("\n  ".join(["the release fails its checks:", *problems]))


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.release", description="Builds and checks a release."
    )
    parser.add_argument("--out", type=Path, default=DEFAULT_FOLDER, help="default: dist/release")
    parser.add_argument("--check-only", action="store_true", help="check what is there, and build nothing")
    options = parser.parse_args()
    folder = options.out.absolute()
    if not options.check_only:
        make(folder)
    for path in verify(folder):
        archs = variant.read_metadata(path)["backend"].get("archs", [])
        megabytes = sum(file.stat().st_size for file in variant.files(path)) / 1e6
        print(f"passed  {path.name:<44}{megabytes:6.1f} MB  {' '.join(archs)}".rstrip())


if __name__ == "__main__":
    run_command(main)
