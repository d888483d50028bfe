"""The fine-tuning example and the training benchmarks, at a tiny size."""

import copy
import itertools
from functools import partial

import pytest
import torch

from benchmarks import layouts, measure, timing
from benchmarks.results import Limit
from benchmarks.workload import Row
from benchmarks.workloads import adamw, loss, training
from examples import finetune
from tests.test_benchmarks import measured
from tests.test_fused_loss import SIZES, new_model

DOCUMENTS = [[3, 4, 5], [6, 7, 8, 9, 10, 11], [12]]


def test_packing_restarts_the_positions_and_hides_each_first_label():
    first, second = itertools.islice(finetune.packed_rows(DOCUMENTS, 7), 2)
    assert first["position_ids"].tolist() == [[0, 1, 2, 0, 1, 2, 3]]
    assert second["input_ids"].tolist() == [[10, 11, 12, 3, 4, 5, 6]]
    assert second["position_ids"].tolist() == [[0, 1, 0, 0, 1, 2, 0]]
    assert second["labels"].tolist() == [[-100, 11, -100, -100, 4, 5, -100]]


def test_the_example_follows_stock_and_notices_when_it_does_not(native, dtype, tmp_path):
    batches = list(itertools.islice(finetune.packed_rows(DOCUMENTS, 40), 5))
    stock, ours = (
        finetune.train(new_model().to(native.device), batches, 3e-3, dtype, package)
        for package in (None, native.lanewise)
    )
    assert finetune.first_steps_agree(ours, stock)
    assert ours.losses == pytest.approx(stock.losses, abs=0.05) and ours.losses[-1] < ours.losses[0] - 0.5
    for factor in (1.1, torch.nan):
        wrong = copy.deepcopy(ours)
        wrong.first_gradients["model.norm.weight"] *= factor
        assert not finetune.first_steps_agree(wrong, stock)
    finetune.plot(ours, stock, tmp_path / "loss.png")
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_the_benchmark_rows_agree_with_their_references(native, monkeypatch):
    def absent(*_, **__):
        raise ImportError("it would compile for a minute")

    monkeypatch.setattr(adamw, "_deepspeed", absent)
    monkeypatch.setattr(loss, "_liger", absent)
    monkeypatch.setattr(adamw, "_ELEMENTS", 5000)
    monkeypatch.setattr(adamw, "_TENSORS", 3)
    monkeypatch.setattr(adamw, "_SMALL_TENSORS", 3)
    monkeypatch.setattr(timing, "_HOST_SECONDS", 0)
    monkeypatch.setattr(measure, "limit_of", lambda workload, device: Limit("read", 1.0))
    device = torch.device(native.device)
    for row in [*adamw.rows(device), Row("loss", lambda *on: loss._loss(loss.Shape(300, 64, 500), *on))]:
        with torch.no_grad():
            *_, result = measure.measure(row, native.lanewise, device, with_peers=True)
        assert result.ours.problem is None
        assert any(peer.counted for peer in result.peers)
        assert [peer for peer in result.peers if peer.microseconds and peer.problem] == []


def test_the_training_tables_show_equal_losses_and_a_failing_peer(native, monkeypatch):
    monkeypatch.setattr(loss, "peers", lambda device: {"torch": loss._eager, "broken": None})
    device = torch.device(native.device)
    builds = [partial(training._loss, loss.Shape(40, 32, 99))]
    builds += [
        partial(training._step, {**SIZES, "head_dim": 16}, 24, offloaded) for offloaded in (False, True)
    ]
    results = [measured(build, native.lanewise, device) for build in builds]
    results[0].row, results[1].row = "t40-h32-v99", "t24"
    rows = layouts.training_loss(results[:1]) + layouts.training_step(results[1:])
    assert [row[0] for row in rows if row[1] == "not run"] == ["broken"]
    assert results[0].peers[1].problem.startswith("TypeError")
    assert all(float(row[4]) < float(row[3]) for row in rows[9:12])
    for alike in (rows[1:3], rows[9:12]):
        losses = [float(row[3]) for row in alike]
        assert max(losses) - min(losses) < 0.02
