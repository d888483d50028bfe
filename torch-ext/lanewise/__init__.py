"""Attention, mixture-of-experts, quantized matmul and CPU Adam kernels for CPUs, NVIDIA and AMD RDNA3."""

import sys
import typing

from . import functional, layers, transformers_support
from ._describe import describe
from .functional.attention import flash_attn_func
from .functional.delta_rule import gated_delta_rule
from .functional.eight_bit import fp8_attention, int8_attention
from .functional.experts import expert_matmul, moe_experts
from .functional.hyper_connection import (
    hyper_connection_collapse,
    hyper_connection_expand,
    hyper_connection_mix,
)
from .functional.kvcache import flash_attn_with_kvcache
from .functional.loss import vocab_ce, vocab_ce_loss
from .functional.matmul import linear, mxfp4_matmul, q4_0_matmul
from .functional.mxfp4 import MXFP4, mxfp4_dequantize, mxfp4_from_gguf, mxfp4_quantize, mxfp4_to_gguf
from .functional.quantized import QuantizedWeight, dequantize, from_gguf, quantize
from .functional.routing import moe_route
from .functional.sdpa import scaled_dot_product_attention
from .functional.selection import indexer_scores, topk
from .functional.sparse import sparse_attention
from .functional.stacked_qkv import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from .modules import MXFP4Experts, MXFP4Linear
from .optim import CPUAdamW
from .transformers_support import fuse_loss_, register_transformers, unregister_transformers
from .transformers_support.gguf import load_gguf, load_gguf_tokenizer
from .transformers_support.packing import dequantize_, quantize_

if typing.TYPE_CHECKING:
    from .functional.attention import flash_attn_varlen_func

__all__ = [
    "MXFP4",
    "CPUAdamW",
    "MXFP4Experts",
    "MXFP4Linear",
    "QuantizedWeight",
    "dequantize",
    "dequantize_",
    "describe",
    "expert_matmul",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "fp8_attention",
    "from_gguf",
    "fuse_loss_",
    "gated_delta_rule",
    "hyper_connection_collapse",
    "hyper_connection_expand",
    "hyper_connection_mix",
    "indexer_scores",
    "int8_attention",
    "layers",
    "linear",
    "load_gguf",
    "load_gguf_tokenizer",
    "moe_experts",
    "moe_route",
    "mxfp4_dequantize",
    "mxfp4_from_gguf",
    "mxfp4_matmul",
    "mxfp4_quantize",
    "mxfp4_to_gguf",
    "q4_0_matmul",
    "quantize",
    "quantize_",
    "register_transformers",
    "scaled_dot_product_attention",
    "sparse_attention",
    "topk",
    "unregister_transformers",
    "vocab_ce",
    "vocab_ce_loss",
]


def __getattr__(name: str) -> object:
    # This lookup is our only sign that transformers is loading us for attn_implementation="OWNER/NAME".
    if name != "flash_attn_varlen_func":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    transformers_support.serve_repository_name(sys._getframe(1))
    return functional.attention.flash_attn_varlen_func


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
