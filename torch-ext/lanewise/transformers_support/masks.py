"""Turns transformers' mask functions into a `Mask`, without reading the device.

A window, padding and documents stay O(tokens). Any other mask is built in full, as eager attention sees it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .lazy_mask import UNBOUNDED, Mask
from .step_mask import StepMask


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    q_offset: int | Tensor | StepMask = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | Mask | None = None,
    **options: Any,
) -> Mask | StepMask:
    """The function for `transformers.AttentionMaskInterface`."""
    # From the submodule, because torch 2.11 cannot trace an import from transformers' lazy top level.
    from transformers.masking_utils import bidirectional_mask_function, prepare_padding_mask, sdpa_mask

    if isinstance(q_offset, StepMask):
        return StepMask(q_offset.step, _plain_window(options))
    if isinstance(attention_mask, Mask):  # `generate` makes it ahead of the model, for a static cache.
        return attention_mask

    mask = partial(Mask, (batch_size, 1, q_length, kv_length), options["dtype"], options["device"])
    padding = prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        padding = padding[:, None, None, kv_offset : kv_offset + kv_length].bool()
    if mask_function is bidirectional_mask_function:
        return mask(attn_mask=padding)

    # A window counts back from the last key, so the host must know where that is.
    if not isinstance(q_offset, Tensor) and not isinstance(kv_offset, Tensor):
        filled = q_offset + q_length - kv_offset
        window = _plain_window(options)
        if window is not None and filled == kv_length:
            return mask(window, padding)
        if window is not None and window[1] == 0 and filled < kv_length:
            return mask(window, None if padding is None else padding[..., :filled], filled=filled)
        if filled == q_length == kv_length and (packed := _packed_rows(mask_function)):
            return mask(packed[0], padding, packed[1])

    options.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    dense = sdpa_mask(
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,  # type: ignore[arg-type]
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        **options,
    )
    return mask(attn_mask=dense)


def _plain_window(options: dict[str, Any]) -> tuple[int, int] | None:
    """The window, if that is the whole mask. transformers sets `allow_is_*_skip` only for such masks."""
    size = options.get("local_size")
    if size == 0 or (size and getattr(options.get("config"), "attention_chunk_size", None)):
        return None
    if options.get("allow_is_causal_skip"):
        return size - 1 if size else UNBOUNDED, 0
    return (size, size) if size and options.get("allow_is_bidirectional_skip") else None


def _packed_rows(mask_function: Any) -> tuple[tuple[int, int], Tensor] | None:
    """The window and the documents, if the mask is a causal or sliding one over packed rows and no more."""
    if torch.compiler.is_compiling():  # It cannot look inside a closure.
        return None
    terms = _terms(mask_function)
    found = dict(terms)
    sliding, packed = (
        found.pop("sliding_window_overlay", None),
        found.pop("packed_sequence_mask_function", None),
    )
    size = sliding["sliding_window"] if sliding else None
    if not packed or list(found) != ["causal_mask_function"] or len(terms) != len(dict(terms)) or size == 0:
        return None
    return (size - 1 if size else UNBOUNDED, 0), packed["packed_sequence_mask"]


def _terms(function: Any) -> list[tuple[str, dict[str, Any]]]:
    """The terms that a mask function ANDs together: the name of each one's factory, and its closure."""
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        return [("unknown", {})]
    maker = function.__qualname__.partition(".")[0]
    values = dict(
        zip(function.__code__.co_freevars, (cell.cell_contents for cell in function.__closure__ or ()))
    )
    if maker == "and_masks":
        return [term for part in values["mask_functions"] for term in _terms(part)]
    if maker == "remap_positions_for_packed_sequence":  # Inside a document it keeps every distance.
        return _terms(values["mask_function"])
    return [(maker, values)]
