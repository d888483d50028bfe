"""Recognizes what a failed download leaves under a model file's name."""

from __future__ import annotations

import re
from pathlib import Path


def why_unreadable(path: Path) -> str | None:
    """For a file that its reader has refused. None if nothing more can be said."""
    with path.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run git lfs pull"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "it is a web page; download the file that the page links to"
    if re.search(r"\.part\d+of\d+$", path.name):
        return "it is one piece of a file; join the pieces with cat"
    if start[8:] and not any(start):
        return "it starts with zeros, as an unfinished download does"
    return None
