"""The benchmarks' method and plumbing. No test here asserts a speed."""

import getpass
import json
import re
import shlex
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks import limits, measure, report, tables, timing, workloads
from benchmarks.moe import Model, Problem
from benchmarks.results import Limit, Result, Run, Timing
from benchmarks.rounds import median_of
from benchmarks.runner import ON_REQUEST, BenchmarkError, Runner, select
from benchmarks.settings import Settings
from benchmarks.workload import Contender, Row, Workload
from benchmarks.workloads import adamw, attention, deepseek, delta_rule, experts, matmul

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")
GPU_ROWS = [row.name for row in workloads.rows(torch.device("cuda"), Settings())]


@pytest.fixture(autouse=True)
def small_and_brief(monkeypatch):
    monkeypatch.setattr(timing, "cold_bytes", lambda device: 2**14)
    monkeypatch.setattr(timing, "_HOST_SECONDS", 0)
    monkeypatch.setattr(measure, "limit_of", lambda workload, device: Limit("read", 1.0))


def measured(build, lanewise=None, device=CPU):
    with torch.no_grad():
        *_, result = measure.measure(Row("row", build), lanewise, device, with_peers=True)
    return result


def test_filters_match_whole_parts_of_a_name():
    assert select(GPU_ROWS, ["matmul/*/m1"]) == ["matmul/14336x4096/m1", "matmul/5760x2880/m1"]
    assert select(GPU_ROWS, ["decode*"]) == ["attention/decode-32k", "attention/decode-8x4k"]
    assert len(select(GPU_ROWS, ["experts"])) == 9
    assert len(set(GPU_ROWS)) == len(GPU_ROWS)
    assert sorted(select(GPU_ROWS, []) + select(GPU_ROWS, ON_REQUEST)) == sorted(GPU_ROWS)
    assert {row.split("/")[0] for row in select(GPU_ROWS, ["train*", "loss"])} == {"attention", "loss"}
    with pytest.raises(BenchmarkError, match=r"no row matches 'matmu'.*attention"):
        select(GPU_ROWS, ["matmul", "matmu"])


@pytest.mark.parametrize(("gib", "generations"), [(None, 0), (16, 0), (20, 2), (24, 3)])
def test_the_report_names_rows_that_exist_and_fit(gib, generations):
    device = "cuda" if gib else "cpu"
    rows = [row.name for row in workloads.rows(torch.device(device), Settings())]
    chosen = select(rows, report.default_rows({"device": device, "gpu": gib and {"GiB": gib}}))
    assert sum(row.startswith("generate/") for row in chosen) == generations < len(chosen)


def test_each_command_of_the_manual_selects_the_rows_of_the_run_below_it():
    page = (ROOT / "docs/benchmarks.md").read_text()
    commands = re.findall(r"^`./run bench (.*?)`$.*?<!-- (\S+json)", page, re.MULTILINE | re.DOTALL)
    assert len(commands) >= 10
    for arguments, file in commands:
        run = Run.load(ROOT / "docs" / file)
        rows = [row.name for row in workloads.rows(torch.device(run.machine["device"]), Settings())]
        chosen = select(rows, shlex.split(re.sub(r"--\w+ \w+", "", arguments)))
        saved = [result.row for result in run.results]  # The portable rows exist only on a Hopper.
        assert sorted(chosen) == sorted(row for row in saved if row in rows or "/portable-" not in row)


@pytest.mark.parametrize(
    ("file", "pattern"),
    [("h100-training", "training/loss"), ("h100-training-step", "training/step"), ("h100-host-time", "host")],
)
def test_the_other_saved_runs_have_todays_rows(file, pattern):
    run = Run.load(ROOT / f"docs/results/{file}.json")
    assert [result.row for result in run.results] == select(GPU_ROWS, [pattern])


def test_one_bad_element_or_peer_is_reported_and_the_row_goes_on():
    right = torch.ones(50, 50)

    def giving(name, value):
        result = right.clone()
        result[7, 7] = value
        return Contender(name, lambda: [result.clone])

    def absent():
        raise ImportError("not installed")

    peers = [Contender("absent", absent), giving("off", 1.1), giving("nan", torch.nan), giving("fine", 1)]
    result = measured(lambda *_: Workload(giving("Lanewise", 1), peers, right.clone))
    assert result.ours.counted > 0 and result.ours.error == 0
    assert [peer.counted is None for peer in result.peers] == [True, True, True, False]
    assert result.peers[0].problem == "ImportError: not installed"
    assert "off by 10.0%" in result.peers[1].problem
    assert tables.text(result).count("wrong") == 2


def test_a_peer_counts_at_its_fastest_correct_setting(tmp_path):
    peers = [
        Timing("peer", "slow", 9.0),
        Timing("peer", "bad", 1.0, problem="off"),
        Timing("peer", "fast", 6.0),
    ]
    run = Run(
        {"gpu": {"name": "a card"}}, [Result("row", Timing("Lanewise", "", 4.0), peers, Limit("read", 3.0))]
    )
    run.save(tmp_path / "run.json")
    assert Run.load(tmp_path / "run.json") == run
    assert "| row | 4.0 |  | 75% read | peer (fast) | 6.0 |  | 1.50x |" in tables.markdown(run)


def one_round(ours, *peers, limit=1.0):
    timings = [Timing("peer", f"layout {number}", time) for number, time in enumerate(peers)]
    return Result("row", Timing("Lanewise", "", ours, 0.01), timings, Limit("read", limit))


def test_one_lucky_round_decides_neither_the_ratio_nor_the_best_setting(tmp_path):
    rounds = [
        one_round(9.0, 1.0, 6.0, limit=3.0),
        one_round(4.0, 8.0, 7.0),
        one_round(2.0, 9.0, 5.0, limit=2.0),
    ]
    run = Run({}, [median_of(rounds)])
    run.save(tmp_path / "run.json")
    assert Run.load(tmp_path / "run.json") == run
    assert "| row | 4.0 | 1.00% | 50% read | peer (layout 1) | 6.0 |  | 1.50x |" in tables.markdown(run)
    spread = "3 rounds: Lanewise 2.0 to 9.0 us; peer (layout 1) 5.0 to 7.0 us"
    assert spread in tables.markdown(run) and spread in tables.text(run.results[0])
    assert "rounds" not in tables.text(median_of(rounds[:1]))


def test_a_failure_in_any_round_stands():
    good, wrong, crashed = one_round(4.0, 6.0, 7.0), one_round(4.0, 6.0, 7.0), one_round(4.0, None)
    wrong.ours.error, wrong.ours.problem = 0.5, "off"
    crashed.peers[0].problem = "crashed"
    result = median_of([good, wrong, crashed])
    assert (result.ours.counted, result.ours.error) == (None, 0.5)
    assert Run({}, [result]).failed
    assert [peer.counted for peer in result.peers] == [None, 7.0]


def test_rotation_covers_the_cold_bytes_with_distinct_memory():
    copies = timing.rotation(torch.rand(100), torch.rand(200))
    assert len({tensor.data_ptr() for copy in copies for tensor in copy}) == 2 * len(copies)
    assert len(copies) * 1200 >= 2**14


@pytest.mark.parametrize("tokens", [1, 3, 40])
def test_routings_use_each_expert_once_a_lap_and_count_it_once(tokens):
    problem = Problem(Model(16, 2, 32, 64), tokens, False, CPU)
    used = [routing.ids.unique() for routing in problem.routings]
    assert len(torch.cat(used).unique()) == sum(map(len, used))
    assert problem.read_bytes == 3 * 32 * 64 * 2 * sum(map(len, used)) // len(used)


SMALL_ROWS = {
    "prefill": lambda *on: attention._batched(attention.Shape(300, 300, True, 2, 4, 2, 64), *on),
    "decode": lambda *on: attention._batched(attention.Shape(1, 300, False, 2, 4, 2, 64), *on),
    "mxfp4": lambda *on: matmul._mxfp4(3, 128, 256, [3], *on),
    **{name: partial(matmul._planar, name, 3, 128, 256) for name in ("nvfp4", *matmul.GGUF_FORMATS)},
    "q4_0-int4": lambda *on: matmul._w4a4(3, 128, 256, *on),
    "qwen3": lambda *on: experts._experts(Model(8, 2, 64, 128), 1, True, [1], *on),
    "gpt-oss": lambda *on: experts._experts(Model(8, 2, 64, 128, True), 1, True, [1], *on),
    "topk": lambda *on: deepseek._topk(2, 300, 7, *on),
    "indexer": lambda *on: deepseek._indexer(2, 50, *on),
    "sparse": lambda *on: deepseek._sparse(2, 600, *on),
    "hyper": lambda *on: deepseek._hyper_connection(1, *on),
    "delta-step": lambda *on: delta_rule._rule(2, 1, 2, *on),
    "delta-prefill": lambda *on: delta_rule._rule(1, 70, 2, *on),
    "adamw": lambda lanewise, _: adamw._adamw(lanewise, CPU),
    "adamw-split": lambda lanewise, device: adamw._split(3, device, lanewise, CPU),
}


@pytest.mark.parametrize("name", SMALL_ROWS)
def test_ours_and_the_peers_agree_with_the_reference(native, monkeypatch, name):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # Inductor takes minutes.
    monkeypatch.setattr(adamw, "_ELEMENTS", 100)
    monkeypatch.setattr(matmul.humming, "matmul", lambda *_: [])  # It would compile for a minute.
    monkeypatch.setattr(matmul.humming, "experts", lambda *_: [])
    result = measured(
        SMALL_ROWS[name],
        native.lanewise,
        CPU if name.startswith(("adamw", "delta")) else torch.device(native.device),
    )
    assert result.ours.problem is None
    assert any(peer.counted for peer in result.peers)
    assert [peer for peer in result.peers if peer.microseconds and peer.problem] == []


def test_the_limit_is_whichever_binds(native):
    def kind(**needs):
        return limits.limit_of(Workload(None, [], None, **needs), torch.device(native.device)).kind

    assert (kind(read_bytes=2**16, flops=1), kind(read_bytes=2**16, flops=1e15)) == ("read", "compute")


def test_a_huge_read_is_scaled_from_a_smaller_one(monkeypatch):
    monkeypatch.setattr(limits, "_read_microseconds", lambda size, device: {2**31: 700.0}[size])
    assert limits.limit_of(Workload(None, [], read_bytes=3 * 2**31), CPU) == Limit("read", 2100.0)


def test_a_dead_worker_costs_one_row():
    row = "attention/decode-4k"
    with Runner("cpu", Settings(peers=False), timeout=0) as runner:
        assert runner.measure(row).ours.problem
        runner._timeout = 300
        assert runner.measure(row).ours.counted


def test_the_command_writes_json_that_prints_as_a_table(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "benchmarks", *arguments]
        return subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout

    path = tmp_path / "run.json"
    assert "SDPA" in run("decode-4k", "--device", "cpu", "--rounds", "2", "--json", path)
    stored = json.loads(path.read_text())
    assert stored["machine"]["versions"]["torch"] and stored["machine"]["lanewise"]["cpu_isa"]
    assert stored["results"][0]["limit"]["microseconds"] > 0
    assert len(stored["results"][0]["ours"]["rounds"]) == 2
    assert "| attention/decode-4k |" in run("--table", path)


def test_the_report_lists_failures_without_private_names(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "attic.example")
    monkeypatch.setattr(getpass, "getuser", lambda: "quill")
    monkeypatch.setattr(Path, "home", lambda: Path("/home/my files"))
    message = "quill@attic cannot open '/mnt/secret/lib.so' or /home/my files/plans/a.txt at 3/4"
    junit = tmp_path / "checks.xml"
    junit.write_text(
        '<testsuite><testcase name="a"/><testcase name="b"><skipped/></testcase>'
        f'<testcase name="c"><failure message="{message}"/></testcase></testsuite>'
    )
    assert report.summarize_checks(junit, 1) == [
        "1 passed, 1 failed, 1 skipped.",
        "- `c`: `USER@HOST cannot open '.../lib.so' or .../a.txt at 3/4`",
    ]
    assert "exit code -11" in report.summarize_checks(tmp_path / "missing.xml", -11)[0]
