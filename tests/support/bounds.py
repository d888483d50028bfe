"""Error bounds that follow from the arithmetic, not from what the kernels happen to give.

A reference is an Estimate: the float64 value, and the slack that f32 sums and rounded intermediates may add
to each element. A result may differ by that slack and by one rounding to its own dtype.
"""

import math
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

F32_ULP = 2.0**-23
# exp, log, tanh and division, as GPUs and SIMD polynomials approximate them.
FUNCTION_ERROR = 16 * F32_ULP


class Estimate(NamedTuple):
    value: torch.Tensor
    slack: torch.Tensor | float = 0.0


def rounding_error(magnitude, dtype):
    """Half an ulp. Subnormals of f32 and bf16 may be flushed; those of f16 may not."""
    info = torch.finfo(dtype)
    floor = info.tiny * info.eps / 2 if dtype == torch.float16 else info.tiny
    return (magnitude * (info.eps / 2)).clamp(min=floor)


def sum_error(terms):
    """Relative to the sum of absolute terms. Whole ulps, because matrix units truncate as they add."""
    return (16 + 2 * math.sqrt(terms)) * F32_ULP


def rdna3_error(value, terms):
    """What RDNA3's matrix units add to `sum_error` in a sum of products. rdna3's dot2.h has their rules.

    Each product loses up to 2^-26 of the running sum, always toward zero, so the losses add up and do not
    average out. `sum_error` covers a running sum that wanders; this covers one that heads for `value`.
    Also, each step of two products flushes a running sum below 2^-126.
    """
    return terms * 2.0**-26 * value.abs() + terms / 2 * 2.0**-126


def spread(errors, matrix):
    """How far `errors @ matrix` can go, for independent errors of at most the given sizes.

    Five times the root of the summed squares is over eight standard deviations of uniform errors.
    """
    return torch.minimum(errors @ matrix.abs(), 5 * (errors.square() @ matrix.square()).sqrt())


def product(left, right, left_errors=None):
    slack = sum_error(left.shape[-1]) * (left.abs() @ right.abs())
    return Estimate(left @ right, slack if left_errors is None else slack + spread(left_errors, right))


def plus(estimate, bias):
    if bias is None:
        return estimate
    bias = bias.double()
    return Estimate(estimate.value + bias, estimate.slack + sum_error(1) * bias.abs())


def times(a, b):
    return Estimate(a.value * b.value, a.slack * (b.value.abs() + b.slack) + a.value.abs() * b.slack)


def rounded(estimate, dtype):
    value, slack = estimate
    return Estimate(value, slack + rounding_error(value.abs() + slack, dtype))


def assert_within(actual, estimate):
    """Element by element. NaN must be where the reference has it, and overflow must give infinity."""
    assert actual.shape == estimate.value.shape
    expected, bound = rounded(estimate, actual.dtype)
    bound = torch.where(expected.isfinite(), bound, 0)
    largest = torch.finfo(actual.dtype).max
    low, high = expected - bound, expected + bound
    low = torch.where(
        low < -largest, -math.inf, torch.where(low > 2 * largest, math.inf, low.clamp(max=largest))
    )
    high = torch.where(
        high > largest, math.inf, torch.where(high < -2 * largest, -math.inf, high.clamp(min=-largest))
    )
    got = actual.detach().to(expected)
    wrong = ~torch.where(expected.isnan(), got.isnan(), (low <= got) & (got <= high))
    if wrong.any():
        places = wrong.nonzero()
        samples = [tuple(place) for place in places[:: max(1, len(places) // 6)].tolist()]
        raise AssertionError(
            f"{len(places)} of {list(actual.shape)} are out of bounds, between {places.amin(0).tolist()} and "
            f"{places.amax(0).tolist()}:\n"
            + "\n".join(
                f"  {list(i)}: {got[i]:.6g}, not {expected[i]:.6g} +- {bound[i]:.2g}" for i in samples
            )
        )


def assert_same(actual, expected):
    """Equal values, dtypes and shapes, with NaN equal to NaN. Takes tensors or tuples of them."""
    # A QuantizedWeight holds a name, which torch compares only as numbers.
    actual, expected = pytree.tree_map_only(str, lambda name: list(name.encode()), (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)
