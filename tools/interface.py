"""Compares the Python interfaces of two variants, from their source alone."""

import shutil
import tempfile
from pathlib import Path

import griffe

# A new value for a constant breaks no call.
_HARMLESS = (griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE,)


def breaking_changes(old: Path, new: Path) -> list[str]:
    """What code written for `old`'s `__all__` could no longer do with `new`."""
    before, after = _load(old), _load(new)
    # Griffe accepts a name that has left __all__ but can still be imported. `import *` would lose it.
    dropped = {
        f"{name}: no longer in __all__" for name in before.exports or () if name not in (after.exports or ())
    }
    changes = griffe.find_breaking_changes(before, after)
    return sorted(dropped | {_explain(change) for change in changes if change.kind not in _HARMLESS})


def _load(variant: Path) -> griffe.Module:
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(variant, Path(scratch, "lanewise"), ignore=shutil.ignore_patterns("*.so", "*.pyc"))
        package = griffe.load(
            "lanewise", search_paths=[scratch], allow_inspection=False, try_relative_path=False
        )
    assert isinstance(package, griffe.Module)
    for name, member in package.members.items():  # Griffe would take every submodule for public.
        member.public = name in (package.exports or ())
    return package


def _explain(change: griffe.Breakage) -> str:
    values = (change.old_value, change.new_value)
    argument = next((f"({value.name})" for value in values if isinstance(value, griffe.Parameter)), "")
    return f"{change.obj.name}{argument}: {change.kind.value.lower()}"
