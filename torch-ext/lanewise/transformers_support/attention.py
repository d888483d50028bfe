"""The function for `transformers.AttentionInterface`."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from ..functional.attention import flash_attn_func
from ..functional.dispatch import wants_gradient
from ..functional.tokenwise import takes_dtype
from .lazy_mask import UNBOUNDED, Mask
from .step_mask import NotReplayableError, Softmax, StepMask

_MAX_HEAD_SIZE, _MAX_BACKWARD_HEAD_SIZE = 512, 256
# Keywords that ask the attention function for work which the model does itself under "eager" and "sdpa".
_UNSUPPORTED = {
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "write_index": "a paged cache outside of generate_batch",
}


class StockAttention(NamedTuple):
    """transformers' own attention for a switched layer, which calls fall back to."""

    eager: Callable[..., Any]
    has_sdpa: bool


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(f'attn_implementation="lanewise" does not support {what}. Use "sdpa" or "eager".')


def unserved_heads(activations: Tensor, head_size: int) -> str | None:
    if head_size > _MAX_HEAD_SIZE:
        return f"a head size of {head_size}"
    # Of the GPU's kernels, only attention takes f32.
    if not takes_dtype(activations) and not (activations.dtype is torch.float32 and activations.is_cuda):
        return f"{activations.dtype} on {activations.device.type}"
    return None


def _unserved_call(query: Tensor, value: Tensor, options: dict[str, Any]) -> str | None:
    if options.get("output_attentions"):
        return "output_attentions=True"
    if options.get("head_mask") is not None:
        return "a head mask"
    if options.get("sinks") is not None:
        return "this model's form of sinks"
    if value.shape[-1] > (head_size := query.shape[-1]):
        return "values that are wider than the keys"
    return unserved_heads(query, head_size)


def _lacks_backward(query: Tensor, key: Tensor, value: Tensor, mask: Mask, options: dict[str, Any]) -> bool:
    """Whether the call needs a gradient that the kernel does not give."""
    is_wide = query.shape[-1] > _MAX_BACKWARD_HEAD_SIZE
    heads = (query, key, value, options.get("s_aux")) if is_wide else ()
    return wants_gradient(mask.attn_mask, options.get("position_bias"), *heads)


def _mask_for(given: Tensor | Mask | None, causal: bool, query: Tensor, keys: int) -> Mask:
    batch, _, queries, _ = query.shape
    shape = (batch, 1, queries, keys)
    if given is None:
        if causal and queries != 1 and queries != keys:
            _refuse(f"causal attention of {queries} queries to {keys} keys with no mask to align them")
        return Mask(shape, query.dtype, query.device, (UNBOUNDED, 0 if causal else UNBOUNDED))
    if isinstance(given, Tensor):
        if given.ndim != 4:  # Broadcasting would take its batch for the queries.
            _refuse(f"a mask of shape {list(given.shape)}, only [batch, heads, queries, keys]")
        return Mask(shape, query.dtype, query.device, attn_mask=given)
    if given.shape != shape:
        _refuse(f"a mask of shape {list(given.shape)} over {batch} rows of {queries} queries and {keys} keys")
    return given


def _with_documents(mask: Mask, offsets: Tensor) -> Mask:
    batch, _, queries, keys = mask.shape
    if mask.doc_ids is not None or len(offsets) <= batch + 1:
        return mask
    if (keys if mask.filled is None else mask.filled) != queries:
        _refuse("packed rows that continue a cache")
    tokens = torch.arange(batch * queries, device=offsets.device, dtype=offsets.dtype)
    return dataclasses.replace(
        mask, doc_ids=torch.bucketize(tokens, offsets, right=True).view(batch, queries)
    )


def _with_bias(attn_mask: Tensor | None, bias: Tensor) -> Tensor:
    if attn_mask is None:
        return bias
    return torch.where(attn_mask, bias, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask + bias


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | Mask | StepMask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes [B,H,S,D] and gives [B,S,H,D]. Like eager attention, it reads the window from the mask alone.

    If the kernel cannot run the call, a switched model falls back to its own code. Any other raises.
    """
    for keyword, feature in _UNSUPPORTED.items():
        if options.get(keyword) is not None:
            _refuse(feature)
    # Some models pass their rate even in eval mode, and leave it to eager attention to ignore it.
    options.update(dropout=dropout if dropout and module.training else 0.0, scaling=scaling)
    if isinstance(attention_mask, StepMask):
        softmax = _softmax_of_step(query, options)
        return attention_mask.step.attend(query, key, value, attention_mask, softmax), None
    causal = options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    mask = _mask_for(attention_mask, causal, query, key.shape[2])
    if (offsets := options.get("cu_seq_lens_q")) is not None:
        mask = _with_documents(mask, offsets)

    what, stock = _unserved_call(query, value, options), vars(module).get("_lanewise_stock_attention")
    if stock and (what or _lacks_backward(query, key, value, mask, options)):
        return _run_stock(stock, module, query, key, value, mask, options)
    if what:
        _refuse(what)
    return _run_kernel(query, key, value, mask, options), None


def _softmax_of_step(query: Tensor, options: dict[str, Any]) -> Softmax:
    if query.shape[-1] % 8 or query.shape[-1] > _MAX_HEAD_SIZE:
        raise NotReplayableError(f"the kernel does not take a head size of {query.shape[-1]}")
    for name in ("dropout", "output_attentions", "head_mask", "sinks", "position_bias", "cu_seq_lens_q"):
        if isinstance(options.get(name), Tensor) or options.get(name):
            raise NotReplayableError(f"its attention takes {name}")
    return Softmax(options["scaling"], options.get("softcap") or 0.0, options.get("s_aux"))


def _run_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Mask, options: dict[str, Any]) -> Tensor:
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if mask.filled is not None:
        k, v = k[:, : mask.filled], v[:, : mask.filled]
    # In a model that is split over devices, accelerate moves tensor arguments but not those inside a Mask.
    attn_mask = None if mask.attn_mask is None else mask.attn_mask.to(q.device)
    doc_ids = None if mask.doc_ids is None else mask.doc_ids.to(q.device)
    if (bias := options.get("position_bias")) is not None:
        attn_mask = _with_bias(attn_mask, bias[..., : k.shape[1]])

    head_size, value_size = q.shape[-1], v.shape[-1]
    if value_size < head_size:  # Latent attention, as in DeepSeek V3.
        v = F.pad(v, (0, head_size - value_size))
    out = flash_attn_func(
        q,
        k,
        v,
        dropout_p=options["dropout"],
        softmax_scale=options["scaling"],
        window_size=mask.window,
        softcap=options.get("softcap") or 0.0,
        s_aux=options.get("s_aux"),
        attn_mask=attn_mask,
        doc_ids=doc_ids,
    )
    return out[..., :value_size].contiguous() if value_size < head_size else out


def _run_stock(
    stock: StockAttention,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    only_eager = any(options.get(name) is not None for name in ("softcap", "s_aux", "sinks", "head_mask"))
    if only_eager or options.get("output_attentions") or not stock.has_sdpa:
        return stock.eager(module, query, key, value, mask.additive(), **options)

    # SDPA's fast kernels take no mask, so leave it out where `is_causal`, aligned top-left, says the same.
    (_, _, queries, keys), causal = mask.shape, mask.window == (UNBOUNDED, 0)
    is_plain = mask.attn_mask is None and mask.doc_ids is None and mask.filled is None
    is_implied = is_plain and (queries in (1, keys) if causal else mask.window == (UNBOUNDED, UNBOUNDED))
    options["is_causal"] = is_implied and causal
    return sdpa_attention_forward(module, query, key, value, None if is_implied else mask.built(), **options)
