"""Modules that hold packed weights. Their state dicts are stored formats, set out in docs/storage.md."""

from .embedding import QuantizedEmbedding
from .experts import MXFP4Experts, QuantizedExperts
from .linear import MXFP4Linear, QuantizedLinear

__all__ = ["MXFP4Experts", "MXFP4Linear", "QuantizedEmbedding", "QuantizedExperts", "QuantizedLinear"]
