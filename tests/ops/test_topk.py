import math

import pytest
import torch

from tests.support import layouts
from tests.support.bounds import assert_same
from tests.support.selection import check_topk


@pytest.mark.parametrize(
    ("rows", "columns", "k"),
    [
        *[(1, 1, 1), (5, 3, 3), (70, 33, 4), (3, 256, 6), (2, 513, 512), (2, 2048, 2048), (3, 4096, 1)],
        *[(2, 4097, 5), (2, 4100, 300), (1, 20000, 2048), (2, 65536, 512), (1, 70001, 1), (1, 40002, 2047)],
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_shapes(target, dtype, rows, columns, k):
    check_topk(target, target.randn(rows, columns, dtype=dtype), k)


def _padded(x, kept):
    return x.masked_fill(torch.arange(len(x)) >= kept, -math.inf)


def _special(x):
    values = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-45, -1e-45, 3e38, -3e38])
    return values[torch.randint(len(values), x.shape)]


HARD_ROWS = {
    "ascending": lambda x: x.sort().values,
    "descending": lambda x: x.sort(descending=True).values,
    "constant": torch.ones_like,
    "all NaN": lambda x: x * math.nan,
    "mostly NaN": lambda x: x.masked_fill(x < 2.5, math.nan),
    "NaN and -inf": lambda x: torch.where(x < 2.5, math.nan, -math.inf),
    "zeros of both signs": lambda x: x * (x > 2.5),
    "few visible": lambda x: _padded(x, 100),
    "some visible": lambda x: _padded(x, 3000),
    "few values": torch.round,
    "an ulp apart": lambda x: 1 + x.round() * 2**-23,
    "outliers": lambda x: x.masked_fill(x > 3, math.inf),
    "best at the end": lambda x: torch.cat([x[:-3], x[-3:] + 10]),
    "special values": _special,
    "random bits": lambda x: torch.randint(-(2**31), 2**31, x.shape, dtype=torch.int32).view(torch.float32),
}


@pytest.mark.parametrize(("columns", "k"), [(300, 40), (300, 300), (9001, 7), (16384, 200)])
@pytest.mark.kernels_ci
def test_hard_rows(target, columns, k):
    check_topk(
        target, torch.stack([row(torch.randn(columns)) for row in HARD_ROWS.values()]).to(target.device), k
    )


@pytest.mark.parametrize("threads", [1, 5])
def test_a_million_columns(target, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check_topk(target, target.randn(1, 2**20 + 3, dtype=torch.float32).mul(64).round(), 2048)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(("rows", "columns", "k"), [(512, 8192, 512), (15, 262144, 2048), (15, 2**20, 512)])
def test_full_sizes(gpu, rows, columns, k):
    x = torch.randn(rows, columns)
    x[: len(HARD_ROWS)] = torch.stack([row(x[0]) for row in HARD_ROWS.values()])
    check_topk(gpu, x.to(gpu.device), k)


@pytest.mark.parametrize("layout", layouts.ALL)
def test_layouts(target, layout):
    for dtype in (torch.float32, torch.bfloat16):
        check_topk(target, layout(target.randn(2, 2, 4200, dtype=dtype)), 9)


def test_rows_past_32_bit_offsets(target):
    check_topk(target, layouts.far_apart(target.randn(3, 5000, dtype=torch.float32), 0), 4)


@pytest.mark.parametrize(
    ("shape", "k"), [((7,), 2), ((0, 5), 2), ((3, 5), 0), ((2, 0), 0), ((2, 1, 3, 5), 5)]
)
def test_leading_dimensions_and_empty_inputs(target, shape, k):
    check_topk(target, target.randn(*shape), k)


def test_the_router_selects_in_the_same_order(target):
    logits = torch.stack([row(torch.randn(256)) for row in HARD_ROWS.values()]).to(target.device)
    assert_same(target.lanewise.moe_route(logits, 40)[0], target.lanewise.topk(logits, 40)[1])
