import math
from functools import partial

import pytest
import torch

from tests.support import layouts
from tests.support.bounds import assert_same
from tests.support.calls import captured
from tests.support.sampling import Ranking, check_greedy, check_sample

FILTERS = {
    "temperature": {"temperature": 0.7},
    "top-k": {"top_k": 50},
    "top-p": {"top_p": 0.6},
    "min-p": {"min_p": 0.1, "temperature": 1.5},
    "all": {"temperature": 1.3, "top_k": 20, "top_p": 0.9, "min_p": 0.2},
}
each_filter = pytest.mark.parametrize("options", FILTERS.values(), ids=FILTERS)


@pytest.mark.parametrize(("rows", "columns"), [(2, 1), (3, 5), (9, 128), (3, 129), (2, 4100), (2, 9001)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_shapes(target, dtype, rows, columns):
    logits = target.randn(rows, columns, dtype=dtype, std=2.0)
    check_greedy(target, logits)
    for options in FILTERS.values():
        check_sample(target, logits, **options)


@pytest.mark.parametrize(
    ("columns", "options"), [(49155, {"top_p": 0.9}), (262208, {"top_k": 50, "top_p": 0.9})], ids=str
)
def test_real_vocabularies(target, columns, options):
    logits = target.randn(1, columns)
    logits[0, -1] = 4
    check_greedy(target, logits)
    check_sample(target, logits, **options)


@each_filter
@pytest.mark.parametrize(("rows", "columns"), [(8, 201088), (3, 2**20 + 3), (600, 1000)])
def test_full_sizes(gpu, dtype, rows, columns, options):
    logits = gpu.randn(rows, columns, dtype=dtype, std=2.0)
    check_greedy(gpu, logits)
    check_sample(gpu, logits, **options)


def _with(x, place, value):
    return x.index_fill(0, torch.tensor(place), value)


HARD_ROWS = {
    "ascending": lambda x: x.sort().values,
    "descending": lambda x: x.sort(descending=True).values,
    "constant": torch.ones_like,
    "few values": torch.round,
    "an ulp apart": lambda x: 1 + x.round() * 2**-23,
    "zeros of both signs": lambda x: x * (x < -2),
    "negative": lambda x: x - 100,
    "huge": lambda x: x * 1e37,
    "one far ahead": lambda x: _with(x, 700, 200.0),
    "best at both ends": lambda x: _with(x, [0, len(x) - 1], 9.0),
    "a few allowed": lambda x: x.masked_fill(x < 2.5, -math.inf),
    "the last allowed": lambda x: _with(x - math.inf, len(x) - 1, -5.0),
    "masked by the lowest float": lambda x: x.masked_fill(x < 2.5, torch.finfo(x.dtype).min),
    "none allowed": lambda x: x - math.inf,
    "NaN": lambda x: _with(_with(x, 3, math.inf), [400, 401, 900], -math.nan),
    "NaN among -inf": lambda x: _with(x - math.inf, len(x) - 1, math.nan),
    "+inf": lambda x: _with(x, [130, 600], math.inf),
}
EXTREMES = {
    "top-k 1": {"top_k": 1},
    "top-k of nearly all": {"top_k": 1200, "top_p": 0.95},
    "top-k of more than all": {"top_k": 2**40},
    "top-p 0": {"top_p": 0.0},
    "min-p 1": {"min_p": 1.0},
    "cold": {"temperature": 1e-30, "top_p": 0.7},
    "hot": {"temperature": 1e30, "top_k": 7},
}


def hard_rows(target):
    return torch.stack([row(torch.randn(1201)) for row in HARD_ROWS.values()]).to(target.device)


@pytest.mark.parametrize("options", (FILTERS | EXTREMES).values(), ids=FILTERS | EXTREMES)
@pytest.mark.kernels_ci
def test_hard_rows(target, options):
    check_sample(target, hard_rows(target), **options)


def test_greedy_on_hard_rows(target):
    check_greedy(target, hard_rows(target))


@pytest.mark.parametrize("layout", [*layouts.ALL, lambda x: x[:1].expand_as(x)])
def test_layouts(target, layout):
    for dtype in (torch.float32, torch.bfloat16):
        logits = layout(target.randn(3, 520, dtype=dtype))
        check_greedy(target, logits)
        check_sample(target, logits, **FILTERS["all"])


def test_an_empty_batch(target):
    logits = target.randn(0, 9)
    check_greedy(target, logits)
    assert_same(target.lanewise.functional.sampling.sample(logits), torch.empty(0, dtype=torch.int64))


def test_logits_may_require_a_gradient(native):
    check_sample(native, native.randn(2, 9).requires_grad_())


def transformers_sample(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    transformers = pytest.importorskip("transformers")
    warpers = [transformers.TemperatureLogitsWarper(temperature)]
    warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    scores = transformers.LogitsProcessorList(warpers)(None, logits.float())
    return torch.multinomial(scores.softmax(-1), 1)[:, 0]


@each_filter
@pytest.mark.parametrize("has_ties", [False, True], ids=["distinct", "tied"])
def test_a_seed_gives_the_tokens_that_transformers_draws(target, options, has_ties, monkeypatch):
    logits = target.randn(16, 1003, dtype=torch.float32, std=2.0)
    if has_ties:
        logits = logits.round().bfloat16()
        if target.device == "cpu":  # Only on a GPU does torch's default sort keep ties in order.
            monkeypatch.setattr(torch, "sort", partial(torch.sort, stable=True))
    results = []
    for sample in (target.lanewise.functional.sampling.sample, transformers_sample):
        torch.manual_seed(1)
        results.append((sample(logits, **options), torch.rand(4, device=target.device)))
    assert_same(*results)


def test_the_distribution(target):
    draws, options = 2000, {"temperature": 2.0, "top_k": 12, "top_p": 0.8}
    logits = target.randn(1, 40, dtype=torch.float32, std=3.0)
    ranking = Ranking(logits, **options)
    kept = ranking.least.item()
    assert 5 <= kept == ranking.most.item() < 12
    tokens = target.lanewise.functional.sampling.sample(logits.expand(draws, -1), **options)
    counts = tokens.cpu().bincount(minlength=40)[ranking.tokens[0, :kept]]
    assert counts.sum() == draws
    expected = draws * ranking.log_weights[0, :kept].softmax(0)
    chi_square = ((counts - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(torch.tensor((kept - 1) / 2), chi_square / 2) > 1e-3


def test_each_replay_of_a_graph_draws_what_a_call_would(gpu):
    logits = gpu.randn(8, 50000)

    def step():
        return gpu.lanewise.functional.sampling.sample(logits, top_k=50, top_p=0.9)

    step()
    graph, tokens = captured(step)
    torch.manual_seed(1)
    expected = [step() for _ in range(3)]
    assert not torch.equal(*expected[:2])
    torch.manual_seed(1)
    for each in expected:
        graph.replay()
        assert_same(tokens, each)
