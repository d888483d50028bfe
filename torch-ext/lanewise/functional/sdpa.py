"""torch's scaled_dot_product_attention, as flash_attn_func on views of its arguments."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from .attention import flash_attn_func
from .dispatch import check_numbers, check_tensor, reports_out_of_memory

_OP = "scaled_dot_product_attention"


@reports_out_of_memory
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention of query [..., Hq, Sq, D] over key [..., Hkv, Sk, D] and value [..., Hkv, Sk, Dv].

    It gives [..., Hq, Sq, Dv]. As in torch, the leading dimensions broadcast, and `is_causal` aligns
    top-left: query i sees keys 0 to i. `attn_mask` gets no gradient.
    """
    _check_inputs(query, key, value)
    check_numbers(_OP, scale=scale)
    (queries, size), (keys, value_size) = query.shape[-2:], value.shape[-2:]
    q, k, v, leading = _batched(query, key, value, enable_gqa)

    window_right = -1
    # torch's CausalBias is a tensor that holds no values. Importing its class would import torch._dynamo.
    if (variant := getattr(attn_mask, "variant", None)) is not None:
        attn_mask, window_right, is_causal = None, 0, is_causal or variant.name == "UPPER_LEFT"
    elif attn_mask is not None:
        attn_mask = _batched_mask(attn_mask, (*leading, queries, keys))
    if is_causal:
        # Our windows align bottom-right, which is also top-left once the keys that no query sees are cut.
        window_right = max(queries - keys, 0)
        if keys > queries:
            k, v = k[:, :, :queries], v[:, :, :queries]
            attn_mask = None if attn_mask is None else attn_mask[..., :queries]

    # The kernels have one head size. Zeros change no score, and their output channels are dropped.
    if value_size > size:
        scale = max(size, 1) ** -0.5 if scale is None else scale
        q, k = pad(q, (0, value_size - size)), pad(k, (0, value_size - size))
    elif value_size < size:
        v = pad(v, (0, size - value_size))

    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = flash_attn_func(q, k, v, dropout_p, scale, window_size=(-1, window_right), attn_mask=attn_mask)
    if value_size < size:
        out = out[..., :value_size].contiguous()
    out = out.transpose(1, 2)
    if len(leading) != 2:
        out = out.reshape(*leading, queries, value_size)
    # torch's kernels lay the result out as the query, and callers' views rely on that.
    return out.contiguous() if query.is_contiguous() else out


def _check_inputs(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(_OP, name, tensor)
        if tensor.is_nested:
            raise RuntimeError(f"{_OP}: {name} is nested, but must be strided; use flash_attn_varlen_func")
        if tensor.dim() < 2:
            raise RuntimeError(f"{_OP}: {name} is {list(tensor.shape)}, but must be [..., tokens, head_size]")
    if key.shape[-1] != query.shape[-1]:
        raise RuntimeError(
            f"{_OP}: key is {list(key.shape)}, but must have query's {query.shape[-1]} channels"
        )
    if value.shape[-2] != key.shape[-2]:
        raise RuntimeError(f"{_OP}: value is {list(value.shape)}, but must have key's {key.shape[-2]} tokens")


def _batched(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...]]:
    """The three as [batch, heads, tokens, channels], and the result's dimensions before its last two."""
    leading, of_key, of_value = query.shape[:-2], key.shape[:-2], value.shape[:-2]
    is_batched = len(leading) == len(of_key) == 2 and of_key == of_value and leading[0] == of_key[0]
    if is_batched and (leading[1] == of_key[1] or (enable_gqa and _divides(of_key[1], leading[1]))):
        return query, key, value, leading

    shapes = [leading]
    for shape in (of_key, of_value):
        is_grouped = enable_gqa and len(shape) > 0 and len(leading) > 0 and _divides(shape[-1], leading[-1])
        shapes.append(torch.Size((*shape[:-1], 1)) if is_grouped else shape)
    try:
        leading = torch.broadcast_shapes(*shapes)
    except RuntimeError:
        raise RuntimeError(
            f"{_OP}: query is {list(query.shape)}, key {list(key.shape)} and value {list(value.shape)}, but "
            "all but their last two dimensions must broadcast; with enable_gqa=True, key's and value's heads "
            "need only divide query's"
        ) from None
    batch, heads = leading[:-1], leading[-1] if leading else 1
    q, k, v = (_merge_batch(tensor, batch) for tensor in (query, key, value))
    if k.shape[1] != v.shape[1]:
        k, v = _repeat_heads(k, heads), _repeat_heads(v, heads)
    return q.expand(-1, heads, -1, -1), k, v, leading


def _divides(part: int, whole: int) -> bool:
    return part > 0 and whole % part == 0


def _merge_batch(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    rest = (1, 1, 1, *tensor.shape)[-3:]
    return tensor.expand(*batch, *rest).reshape(math.prod(batch), *rest)


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    return tensor[:, :, None].expand(-1, -1, heads // max(tensor.shape[1], 1), -1, -1).flatten(1, 2)


def _batched_mask(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    check_tensor(_OP, "attn_mask", mask)
    pairs = zip(reversed(mask.shape), reversed(scores))
    if mask.dim() > len(scores) or not all(own == 1 or own == size for own, size in pairs):
        raise RuntimeError(f"{_OP}: attn_mask is {list(mask.shape)}, but must broadcast to {list(scores)}")
    return mask if len(scores) <= 4 and mask.dim() > 0 else _merge_batch(mask, scores[:-3])
