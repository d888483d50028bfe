"""The same values, laid out in awkward ways. Whatever lies around them is NaN, 0xFF or True."""

import pytest
import torch


def _poisoned(like, shape):
    if like.dtype == torch.bool:
        return like.new_ones(shape)
    fill = float("nan") if like.is_floating_point() else torch.iinfo(like.dtype).max
    return torch.full(shape, fill, dtype=like.dtype, device=like.device)


def embedded(tensor):
    """With a margin on every side that keeps its alignment, so that the kernels read it in place."""
    margins = [1] * (tensor.dim() - 1) + [16]
    buffer = _poisoned(
        tensor, [size + 2 * margin for size, margin in zip(tensor.shape, margins, strict=True)]
    )
    return buffer[tuple(slice(margin, -margin) for margin in margins)].copy_(tensor)


def followed_by_poison(tensor):
    return _poisoned(tensor, [tensor.numel() + 4096])[: tensor.numel()].view(tensor.shape).copy_(tensor)


def offset_by_one(tensor):
    return _poisoned(tensor, [tensor.numel() + 2])[1:-1].view(tensor.shape).copy_(tensor)


def odd_row_stride(tensor):
    return _poisoned(tensor, [*tensor.shape[:-1], tensor.shape[-1] + 3])[..., :-3].copy_(tensor)


def every_other_element(tensor):
    return _poisoned(tensor, [*tensor.shape, 2])[..., 0].copy_(tensor)


def reversed_dimensions(tensor):
    return _poisoned(tensor, tensor.shape[::-1]).permute(*range(tensor.dim())[::-1]).copy_(tensor)


ALL = [embedded, followed_by_poison, offset_by_one, odd_row_stride, every_other_element, reversed_dimensions]


def strided(tensor, order, gap, offset):
    """`order` lists the dimensions from the outermost. `gap` elements follow each run of each."""
    strides, span = [0] * tensor.dim(), 1
    for dim in reversed(order):
        strides[dim], span = span, span * max(tensor.shape[dim], 1) + gap
    return _poisoned(tensor, [offset + span]).as_strided(tensor.shape, strides, offset).copy_(tensor)


def far_apart(tensor, dim):
    """Spreads `dim` out until its last entry starts past 2**32 bytes. The gaps are never touched."""
    strides = list(tensor.contiguous().stride())
    strides[dim] = ((1 << 32) // tensor.element_size() // (tensor.shape[dim] - 1) // 64 + 1) * 64
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    storage = torch.UntypedStorage(span * tensor.element_size(), device=tensor.device)
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, strides).copy_(tensor)


def past_32_bits(dim):
    """`far_apart` as a case beside ALL, under the name that marks the tests that take gigabytes."""
    return pytest.param(lambda tensor: far_apart(tensor, dim), id="past_32_bits")


def relaid(layout, value):
    """Applies a layout to a tensor, to both halves of an MXFP4 pair, or to nothing."""
    if isinstance(value, tuple):
        return tuple(layout(part) for part in value)
    return layout(value) if isinstance(value, torch.Tensor) else value


def copied_shapes(function):
    """The shapes of the tensors that torch copies while `function` runs."""
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        function()
    return [event.input_shapes[0] for event in profile.function_events if event.name == "aten::copy_"]
