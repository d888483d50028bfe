"""Modules that hold MXFP4 weights. Their state dicts are stored formats, set out in docs/api.md."""

from .experts import MXFP4Experts
from .linear import MXFP4Linear

__all__ = ["MXFP4Experts", "MXFP4Linear"]
