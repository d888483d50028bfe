"""The whole-model benchmark, the host-time table and the granite example, at tiny sizes."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks import host_time, timing
from benchmarks.models import __main__ as command
from benchmarks.models import contest, shapes
from examples import granite

from .tiny import build


def tiny_contest(target, name, monkeypatch):
    monkeypatch.setattr(timing, "_HOST_SECONDS", 0)
    monkeypatch.setattr(timing, "_SAMPLES", 2)
    target.lanewise.register_transformers()
    shape = shapes.shape_of(name, tiny=True)
    model = shapes.random_packed_model(target.lanewise, shape, torch.device(target.device))
    return contest.Contest(target.lanewise, model, context=130)


def test_the_command_offers_every_model_and_phase():
    assert [*command.MODELS, *command.PHASES] == [*shapes.SHAPES, *contest.PHASES]


@pytest.mark.parametrize("name", shapes.SHAPES)
def test_every_setting_computes_the_same_logits(native, monkeypatch, capsys, name):
    race = tiny_contest(native, name, monkeypatch)
    race.time_everything(["decode b8", "prefill b1"])
    lines, holds = race.table()
    assert holds and not any("not run" in line or "WRONG" in line for line in lines), lines
    assert len({(entry.weights, entry.setting) for entry in race.entries}) >= 6
    race.print_profiles(["decode b1"])
    assert capsys.readouterr().out.count("calls  Lanewise attention") == 2


def test_a_failing_or_wrong_line_is_shown_and_the_rest_go_on(cpu, monkeypatch):
    race = tiny_contest(cpu, "qwen3-30b-a3b", monkeypatch)
    monkeypatch.setattr(cpu.lanewise.layers, "run_router", lambda *_: 1 / 0)
    monkeypatch.setattr(cpu.lanewise.MXFP4Experts, "forward", lambda _, x, *__: 9 * x.roll(1, -1))
    race.time_everything(["decode b1"])
    lines, holds = race.table()
    assert not holds
    assert sum("not run: ZeroDivisionError" in line for line in lines) == 2
    assert [line.split()[2] for line in lines if "WRONG" in line] == ["MXFP4"]


def test_host_time_has_a_line_for_each_op(native, monkeypatch):
    monkeypatch.setattr(host_time, "_ROUNDS", 1)
    _, sdpa, *ours = host_time.measure(native.lanewise, torch.device(native.device))
    assert sdpa.endswith("1.00") and len(ours) == 5
    assert all(float(line.split()[-1]) > 0 for line in ours)


def test_the_example_sees_what_four_bits_cost(tmp_path, capsys):
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(97)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    build("granitemoe").save_pretrained(tmp_path)
    granite.main(["--model", str(tmp_path), "--prompts", "w5 w6 w7", "w8 w9", "--tokens", "8"])
    table = [line.split()[-4:] for line in capsys.readouterr().out.splitlines()[-4:]]
    stock, dense, _, packed = (float(row[0]) for row in table)
    assert (stock, table[0][1]) == (0, "100.0%")
    assert dense < packed / 4
