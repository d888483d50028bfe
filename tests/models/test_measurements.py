"""The whole-model benchmark, the host-time table and the granite example, at tiny sizes."""

import os

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks import host_time, timing
from benchmarks.models import __main__ as command
from benchmarks.models import contest, lines, shapes, steps
from benchmarks.models.table import summary, table
from examples import granite

from .tiny import build


def tiny_contest(target, name, monkeypatch):
    monkeypatch.setattr(timing, "_HOST_SECONDS", 0)
    monkeypatch.setattr(timing, "_SAMPLES", 2)
    monkeypatch.setattr(steps, "_UNGRAPHED_LAPS", 1)
    target.lanewise.register_transformers()
    shape = shapes.shape_of(name, tiny=True)
    model = shapes.random_packed_model(target.lanewise, shape, torch.device(target.device))
    return contest.Contest(target.lanewise, model, context=130)


def test_every_model_has_a_shape():
    assert list(lines.STOCK_ATTENTIONS) == list(shapes.SHAPES)


@pytest.mark.parametrize("name", shapes.SHAPES)
def test_every_setting_computes_the_same_logits(native, monkeypatch, name):
    race = tiny_contest(native, name, monkeypatch)
    entries = [race.time(line) for line in lines.lines_for(name, ["decode b8", "prefill b1"], False)]
    rows, holds = table(entries, 130)
    assert holds and not any("not run" in row[-1] or "WRONG" in row[-1] for row in rows), rows
    assert len(entries) >= 11
    _, decode, prefill = summary({name: entries}, compiled=False)
    stock = [row for row in rows if row[0] == "decode b8" and row[2].startswith("stock")]
    assert float(decode[3]) == min(float(row[3]) for row in stock) and prefill[1] == "prefill b1"
    text, shares = race.profile(lines.Line("decode b1", "MXFP4", layers=True))
    profile = "\n".join(text)
    assert sum(shares.values()) == pytest.approx(1)
    assert all(f"calls  Lanewise {kind}" in profile for kind in ("attention", "router", "norms", "experts"))


def test_compiled_layers_share_a_graph_and_keep_their_own_caches(cpu, monkeypatch):
    torch.compiler.reset()
    graphs, compile = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **_: compile(function, backend=lambda g, _: graphs.append(g) or g)
    )
    race = tiny_contest(cpu, "qwen3-30b-a3b", monkeypatch)
    compiled, plain = (race.time(lines.Line("decode b1", "bf16", compiled=flag)) for flag in (True, False))
    assert (compiled.logits == plain.logits).all(), compiled.note
    assert sum("flash_attn_func" in graph.code for graph in graphs) == 1


def test_a_failing_or_wrong_line_is_shown_and_the_rest_go_on(cpu, monkeypatch):
    race = tiny_contest(cpu, "qwen3-30b-a3b", monkeypatch)
    monkeypatch.setattr(cpu.lanewise.transformers_support.routers, "moe_route", lambda *_, **__: 1 / 0)
    monkeypatch.setattr(cpu.lanewise.MXFP4Experts, "forward", lambda _, x, *__: 9 * x.roll(1, -1))
    rows, holds = table(
        [race.time(line) for line in lines.lines_for("qwen3-30b-a3b", ["decode b1"], False)], 1
    )
    assert not holds
    assert sum("not run: ZeroDivisionError" in row[-1] for row in rows) == 2
    assert [row[1] for row in rows if "WRONG" in row[-1]] == ["MXFP4"]


def test_a_dead_worker_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr("os.environ", dict(os.environ))
    assert (
        command.main(["--models", "gpt-oss-20b", "--phases", "decode b1", "--compile", "--timeout", "0"]) == 1
    )
    assert capsys.readouterr().out.count("not run: its worker died or hung") == 6


def test_host_time_has_a_line_for_each_op(native, monkeypatch):
    monkeypatch.setattr(host_time, "_ROUNDS", 1)
    _, sdpa, *ours = host_time.measure(native.lanewise, torch.device(native.device))
    assert sdpa[-1] == "1.00" and len(ours) == 6
    assert all(float(microseconds) > 0 for _, microseconds, _ in ours)


def test_the_example_sees_what_four_bits_cost(tmp_path, capsys):
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(97)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    build("granitemoe").save_pretrained(tmp_path)
    granite.main(["--model", str(tmp_path), "--prompts", "w5 w6 w7", "w8 w9", "--tokens", "8"])
    cells = [line.split()[-4:] for line in capsys.readouterr().out.splitlines()[-4:]]
    stock, dense, _, packed = (float(row[0]) for row in cells)
    assert (stock, cells[0][1]) == (0, "100.0%")
    assert dense < packed / 4
