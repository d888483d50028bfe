"""However the elements are divided among tensors, they fill the same chunks, each element once."""

import random
from types import SimpleNamespace

import pytest
import torch

from .helpers import BF16, assert_same, randoms, step

CHUNK = 1000


@pytest.fixture(autouse=True)
def small_chunks(chunks, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", CHUNK)


def drawn_shapes(seed):
    """Scalars, empty tensors, and rows that are short, long or longer than a chunk."""
    draw = random.Random(seed)
    sizes = [[], [[0, 1, 7, 125, 126, 501, 2999]], [[1, 3, 9], [1, 40, 125, 126, 700, 1001]]]
    sizes.append([[1, 4], [2, 5], [3, 63, 300]])
    return [tuple(map(draw.choice, draw.choice(sizes))) for _ in range(20)]


def numbered(shapes):
    """Stand-ins for runs, whose elements hold their own numbers."""
    tensors = map(torch.empty, shapes)
    return [SimpleNamespace(exp_avg=torch.arange(each.numel()).view_as(each)) for each in tensors]


@pytest.mark.parametrize("seed", range(20))
def test_segments_cover_each_tensor_in_order(chunks, seed):
    runs = numbered(drawn_shapes(seed))
    segments = [segment for chunk in chunks.filled(runs) for segment in chunk]
    for run in runs:
        covered = 0
        for segment in (segment for segment in segments if segment.run is run):
            assert segment.first == covered
            assert_same(run.exp_avg[segment.place].flatten(), torch.arange(covered, covered + segment.size))
            covered += segment.size
        assert covered == run.exp_avg.numel()


@pytest.mark.parametrize("seed", range(20))
def test_chunks_are_full_and_cross_in_at_most_eight_copies(chunks, seed):
    filled = chunks.filled(numbered(drawn_shapes(seed)))
    *sizes, last = (sum(segment.size for segment in chunk) for chunk in filled)
    assert all(CHUNK * 7 / 8 < size <= CHUNK for size in sizes) and 0 < last <= CHUNK
    assert max(len(chunks.transfers(chunk)) for chunk in filled) <= 8


def test_only_small_segments_are_joined(chunks):
    (chunk,) = chunks.filled(numbered([(5,), (126,), (125,), (400,), ()]))
    assert [[segment.size for segment in transfer] for transfer in chunks.transfers(chunk)] == [
        [126],
        [400],
        [5, 125, 1],
    ]


@pytest.mark.parametrize("tensors", [1, 7, 24, 30, 600])
def test_many_tensors_take_as_many_host_steps_as_one(lanewise, place, staging, monkeypatch, tensors):
    steps = []
    monkeypatch.setattr(staging._Chunk, "step", lambda chunk, settings: steps.append(1))
    params = place(randoms(0, BF16, [(12_600 // tensors,)] * tensors))
    step(lanewise.CPUAdamW(params), params, 0)
    is_staged = not (params[0].is_cpu and params[0].is_contiguous())
    assert steps == [1] * 13 * is_staged


@pytest.mark.parametrize("mode", ["master", "stochastic"])
@pytest.mark.parametrize("seed", range(5))
def test_cuts_change_no_bit(lanewise, place, seed, mode):
    expected = randoms(0, BF16, drawn_shapes(seed))
    params = place(expected)
    for each in (params, expected):
        optimizer = lanewise.CPUAdamW(each, lr=0.1, mode=mode)
        for number in range(2):
            step(optimizer, each, number)
    assert_same(params, expected)
